// The forward kernel for more than a few outputs, and for convolutions.
#pragma once

#include "blocking.h"

namespace kasam::cpu {
namespace {

// Computes one group's `outputs` for every pixel and tap of a patch, and hands each finished tile
// to finish(rows, column tile, values). Sums start from `bias`, if that has data.
template <class Finish>
void forward_patch(const Problem& problem, const Patch& patch, Range all_rows, int64_t group,
                   Range outputs, const Table& bias, Finish finish) {
  const Lattice pixels = patch.pixels();
  const Range all_columns{0, patch.taps() * outputs.size()};
  const Blocking block(problem, all_rows.size(), all_columns.size(), problem.inputs);
  const int64_t first_channel = group * problem.inputs;
  const bool scaled = problem.scale.data;

  Scratch scratch;
  const Columns x(scratch, block.loaded_features, block.rows);
  const Columns scale(scratch, scaled * block.loaded_features, block.rows);
  const Entries entries(scratch, problem, block.features, block.rows, problem.derivative,
                        problem.base.data, false);
  Slab slab(scratch, problem, block);
  Real* y = scratch.take<Real>(block.tiles() * block.tile_size());

  const auto add_features = [&](Range rows, Range columns, Range features, Range loaded) {
    for_tiles(columns, outputs, [&](int64_t index, const ColumnTile& tile) {
      const bool first = features.begin == 0;
      Real start[kTileWidth] = {};
      if (first && bias.data) {
        read({start, 0, 1}, {bias, tile.segments[0].output * bias.output, 0, bias.output}, 1,
             tile.width);
      }
      slab.read(entries, {patch, tile, index, rows.size(), features, loaded});
      // The last features finish a few rows at a time, while those are in L1.
      const bool last = features.end == problem.inputs;
      for_blocks({0, rows.size()}, last ? kRowsInL1 : rows.size(), [&](Range part) {
        Real* sums = first && last ? y : y + index * block.tile_size() + part.begin * tile.stride();
        with_form(tile, entries, [&](auto vectors, auto taps, auto one_level) KASAM_LAMBDA {
          forward_tile<vectors(), taps(), one_level()>(entries, slab, features.size(), part,
                                                       !first      ? sums
                                                       : bias.data ? start
                                                                   : nullptr,
                                                       first ? 0 : tile.stride(), sums);
        });
        if (last) finish(part + rows.begin, tile, Tile{sums, tile.stride(), 1});
      });
    });
  };

  for_blocks(all_rows, block.rows, [&](Range rows) {
    for_blocks(all_columns, block.columns, [&](Range columns) {
      for_blocks({0, problem.inputs}, block.loaded_features, [&](Range loaded) {
        const Range channels = loaded + first_channel;
        x.read(problem.x, pixels, rows, channels);
        if (scaled) scale.read(problem.scale, pixels, rows, channels);
        for_blocks(loaded, block.features, [&](Range features) {
          const int64_t at = features.begin - loaded.begin;
          entries.locate(problem, features + first_channel, x.tile(at), scale.tile(at),
                         rows.size());
          add_features(rows, columns, features, loaded);
        });
      });
    });
  });
}

// How many pieces to cut the rows and each group's outputs into, so that every thread has work.
struct ForwardSplit {
  int64_t row_parts, output_parts;

  ForwardSplit(const Problem& problem, int threads, int64_t rows, int64_t most_rows) {
    const int64_t wanted = ceil_div(threads, problem.groups);
    const int64_t tiles = ceil_div(problem.outputs, kTileWidth);
    row_parts = ceil_div(rows, most_rows), output_parts = 1;
    // A cut through the rows repeats the packing of K weight rows; one through the outputs repeats
    // the locating of every row.
    const bool cut_outputs = problem.num_basis * tiles * 4 > rows / row_parts && tiles > 1;
    if (row_parts < wanted && cut_outputs)
      output_parts = std::min(tiles, ceil_div(wanted, row_parts));
    row_parts = std::min(rows, round_up(row_parts, ceil_div(wanted, output_parts)));
  }

  template <class Body>
  void run(const Problem& problem, int threads, Body body) const {
    parallel_tasks(problem.groups * output_parts * row_parts, threads, [&](int64_t task) {
      const int64_t rest = task / row_parts, group = rest / output_parts;
      const Range own{group * problem.outputs, (group + 1) * problem.outputs};
      body(task % row_parts, group, own.part(rest % output_parts, output_parts, kLanes));
    });
  }
};

inline void pointwise_forward(const Problem& problem, int threads) {
  const Box box = whole_box(problem, &Axis::size);
  for_patches(problem, {0, problem.samples}, box, [&](const Patch& patch) {
    const Lattice pixels = patch.pixels();
    const ForwardSplit split(problem, threads, pixels.rows(), most_block_rows(problem));
    split.run(problem, threads, [&](int64_t part, int64_t group, Range outputs) {
      const Range own = Range{0, pixels.rows()}.part(part, split.row_parts);
      forward_patch(problem, patch, own, group, outputs, problem.bias,
                    [&](Range rows, const ColumnTile& tile, Tile values) {
                      const int64_t first = tile.segments[0].output;
                      pixels.write(problem.y, values, rows, {first, first + tile.width});
                    });
    });
  });
}

// Sums a box of outputs channels-last in scratch memory, then writes it to y.
inline void convolve_box(const Problem& problem, Range samples, const Box& box, int64_t group,
                         Range outputs) {
  Scratch scratch;
  const Staged staged(scratch, samples, box, outputs);
  const Lattice& positions = staged.positions;
  const Tile sums = staged.tile();
  if (const Table& bias = problem.bias; bias.data) {
    read(sums, {bias, outputs.begin * bias.output, 0, bias.output}, positions.rows(),
         outputs.size());
  } else {
    fill(sums.data, positions.rows() * outputs.size());
  }

  for_patches(problem, samples, box, [&](const Patch& patch) {
    Landings landings(patch, box, staged.signal);
    const auto add_taps = [&](Range rows, const ColumnTile& tile, Tile values) {
      landings.choose(rows);
      for (const auto& segment : tile) {
        const auto [offsets, shift] = landings.through(segment.tap);
        scatter_rows(staged.tile(shift + segment.output).data, offsets,
                     values.at(0, segment.column), rows.size(), segment.count);
      }
    };
    forward_patch(problem, patch, {0, patch.pixels().rows()}, group, outputs, Table{}, add_taps);
  });
  positions.write(problem.y, sums, {0, positions.rows()}, outputs);
}

inline void convolution_forward(const Problem& problem, int threads) {
  const Box whole = whole_box(problem, &Axis::output_size);
  const int64_t rows = all_outputs(problem).rows();
  ForwardSplit split(problem, threads, rows, most_block_rows(problem));
  // Whole samples if there are enough; else bands too, each much deeper than the halo it repeats.
  int axis = 0;
  while (axis < kAxes - 1 && whole[axis].size() == 1) ++axis;
  const Axis& along = problem.axes[axis];
  const int64_t halo = along.dilation * (along.kernel - 1) / along.stride;
  const int64_t sample_parts = std::min(split.row_parts, problem.samples);
  const int64_t most_bands =
      std::max(whole[axis].size() / (1 + 8 * halo), ceil_div(threads, sample_parts));
  const int64_t bands =
      std::min({ceil_div(split.row_parts, sample_parts), most_bands, whole[axis].size()});
  split.row_parts = sample_parts * bands;
  split.run(problem, threads, [&](int64_t part, int64_t group, Range outputs) {
    Box box = whole;
    box[axis] = whole[axis].part(part % bands, bands);
    convolve_box(problem, Range{0, problem.samples}.part(part / bands, sample_parts), box, group,
                 outputs);
  });
}

inline void wide_forward(const Problem& problem) {
  const int threads = threads_for(pass_cycles(problem));
  is_pointwise(problem) ? pointwise_forward(problem, threads)
                        : convolution_forward(problem, threads);
}

}  // namespace
}  // namespace kasam::cpu
