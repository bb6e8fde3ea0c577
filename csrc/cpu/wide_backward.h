// The backward kernels for more than a few outputs, and for convolutions.
#pragma once

#include <optional>

#include "parameter_sums.h"
#include "sorted.h"

namespace kasam::cpu {
namespace {

// A block of features' share of the input gradient.
class InputGradient {
 public:
  InputGradient(Scratch& scratch, const Problem& problem, const Blocking& block)
      : entries(scratch, problem, block.features, block.rows, problem.derivative + 1,
                problem.base.data, problem.order > 0 && !Slab::gathers(problem, block.rows)),
        slab_(scratch, problem, block) {}

  void add(const Step& step, const Real* grad, Tile out) {
    slab_.read(entries, step);
    with_form(step.tile, entries, [&](auto vectors, auto taps, auto one_level) KASAM_LAMBDA {
      input_gradient_tile<vectors(), taps(), one_level()>(entries, slab_, step.features.size(),
                                                          step.rows, grad, out);
    });
  }

  const Entries entries;

 private:
  Slab slab_;
};

// A block of features' weight and base gradients. Sorting the rows by cell lets a cell's sums stay
// in registers, which pays once rows share cells.
class WeightGradient {
 public:
  WeightGradient(Scratch& scratch, const Problem& problem, const Blocking& block)
      : entries(scratch, problem, block.features, block.rows, problem.derivative,
                problem.grad_base.data, false),
        slab_(scratch, problem, block) {
    if (!slab_.gathered && block.rows * problem.num_levels >= problem.num_basis) {
      sorted_.emplace(scratch, problem, block, entries, slab_);
    }
  }

  void sort(int64_t features, int64_t rows) const {
    if (sorted_) sorted_->sort(features, rows);
  }

  void add(const Step& step, const Real* grad, const Table& to_weight, const Table& to_base,
           Write how) {
    const int64_t features = step.features.size();
    slab_.clear(entries, step);
    if (sorted_) {
      sorted_->add_gradient(features, grad, step.tile.stride());
    } else {
      with_form(step.tile, entries, [&](auto vectors, auto taps, auto) KASAM_LAMBDA {
        scatter_gradient_tile<vectors(), taps()>(entries, slab_, features, step.rows, grad);
      });
    }
    slab_.write(to_weight, to_base, entries, step, how);
  }

  const Entries entries;

 private:
  Slab slab_;
  std::optional<SortedBlock> sorted_;
};

// The gradient of y, or a copy of part of it that starts at offset `origin`.
struct Upstream {
  const Signal& signal;
  int64_t origin;
};

// The upstream gradient of a tile's columns; zero where a tap falls outside y.
inline void read_upstream(const Problem& problem, const Upstream& upstream, const Patch& patch,
                          const ColumnTile& tile, Range rows, Real* data) {
  const Tile to{data, tile.stride(), 1};
  const Signal& y = upstream.signal;
  if (is_pointwise(problem)) {
    const int64_t first = tile.segments[0].output;
    tile.pad(data, rows.size());
    return patch.pixels().read(to, y, rows, {first, first + tile.width});
  }
  Landings landings(patch, whole_box(problem, &Axis::output_size), y);
  for_blocks({0, rows.size()}, kRowsInL1, [&](Range part) {
    const int64_t count = part.size();
    landings.choose(part + rows.begin);
    tile.pad(&to(part.begin, 0), count);
    for (const auto& segment : tile) {
      const auto [offsets, shift] = landings.through(segment.tap);
      const Tile own = to.at(part.begin, segment.column);
      const int64_t first = shift + segment.output * y.channel - upstream.origin,
                    step = y.axis[kAxes - 1];
      if (y.channel == 1 && y.dtype == kRealType) {
        gather_rows(own, static_cast<Real*>(y.data) + first, offsets, count, segment.count);
        continue;
      }
      clear(own, count, segment.count);
      for (int64_t row = 0, end = 1; row < count; row = end++) {
        if (offsets[row] < 0) continue;
        while (end < count && offsets[end] == offsets[end - 1] + step) ++end;
        read(own.at(row, 0), {y, first + offsets[row], step, y.channel}, end - row, segment.count);
      }
    }
  });
}

// One task: some rows of a patch and some features of a group. With Write::kAssign, the first block
// of rows overwrites the parameters' sums.
inline void backward_patch(const Problem& problem, const Upstream& y, const Patch& patch,
                           Range all_rows, int64_t group, Range all_features,
                           const Table& to_weight, const Table& to_base, Write first_write) {
  const Lattice pixels = patch.pixels();
  const Range outputs{group * problem.outputs, (group + 1) * problem.outputs};
  const Range all_columns{0, patch.taps() * outputs.size()};
  const Blocking block(problem, all_rows.size(), all_columns.size(), all_features.size());
  const int64_t first_channel = group * problem.inputs;

  Scratch scratch;
  std::optional<InputGradient> inputs;
  std::optional<WeightGradient> weights;
  if (problem.grad_x.data) inputs.emplace(scratch, problem, block);
  if (to_weight.data || to_base.data) weights.emplace(scratch, problem, block);
  const bool scaled = problem.scale.data && weights;
  const Columns x(scratch, block.loaded_features, block.rows);
  const Columns scale(scratch, scaled * block.loaded_features, block.rows);
  // Across several blocks of columns, every feature's sums have to wait for the last.
  const bool waits = block.columns < all_columns.size();
  const int64_t kept_features = waits ? all_features.size() : block.loaded_features;
  const Columns grad_x(scratch, inputs ? kept_features : 0, block.rows);
  Real* upstream = scratch.take<Real>(block.tiles() * block.tile_size());

  const auto run_loaded = [&](Range rows, Range columns, Range loaded) {
    const Range channels = loaded + first_channel;
    const int64_t kept = waits ? all_features.begin : loaded.begin;
    const Write how = rows.begin == all_rows.begin ? first_write : Write::kAdd;
    x.read(problem.x, pixels, rows, channels);
    if (scaled) scale.read(problem.scale, pixels, rows, channels);
    if (inputs && columns.begin == 0) {
      clear(grad_x.tile(loaded.begin - kept), round_up(rows.size(), kLanes), loaded.size());
    }
    for_blocks(loaded, block.features, [&](Range features) {
      const Range own = features + first_channel;
      const int64_t at = features.begin - loaded.begin;
      if (inputs) inputs->entries.locate(problem, own, x.tile(at), {}, rows.size());
      if (weights) {
        weights->entries.locate(problem, own, x.tile(at), scale.tile(at), rows.size());
        weights->sort(features.size(), rows.size());
      }
      for_tiles(columns, outputs, [&](int64_t index, const ColumnTile& tile) {
        Real* grad = upstream + index * block.tile_size();
        const Step step{patch, tile, index, rows.size(), features, loaded};
        if (features.begin == all_features.begin) {
          read_upstream(problem, y, patch, tile, rows, grad);
        }
        if (inputs) inputs->add(step, grad, grad_x.tile(features.begin - kept));
        if (weights) weights->add(step, grad, to_weight, to_base, how);
      });
    });
    if (inputs && columns.end == all_columns.end) {
      pixels.write(problem.grad_x, grad_x.tile(loaded.begin - kept), rows, channels);
    }
  };

  for_blocks(all_rows, block.rows, [&](Range rows) {
    for_blocks(all_columns, block.columns, [&](Range columns) {
      for_blocks(all_features, block.loaded_features,
                 [&](Range loaded) { run_loaded(rows, columns, loaded); });
    });
  });
}

// A convolution reads the upstream gradient once for each tap, so unless a sample is very large it
// goes through a few samples at a time, from a channels-last copy.
template <class Body>
void for_staged_patches(const Problem& problem, int64_t group, int64_t part, int64_t parts,
                        Body body) {
  constexpr int64_t kMostStagedBytes = 4 << 20;
  const Box box = whole_box(problem, &Axis::output_size);
  const int64_t positions = lattice_of({0, 1}, box).rows();
  const int64_t fit = kMostStagedBytes / sizeof(Real) / (positions * problem.outputs);
  const bool ready = problem.y.channel == 1 && problem.y.dtype == kRealType;
  if (is_pointwise(problem) || ready || fit == 0 || problem.samples < parts) {
    return for_patches(problem, {0, problem.samples}, box, [&](const Patch& patch) {
      const Range rows = Range{0, patch.pixels().rows()}.part(part, parts);
      if (rows.size() > 0) body(Upstream{problem.y, 0}, patch, rows);
    });
  }
  const Range outputs{group * problem.outputs, (group + 1) * problem.outputs};
  const int64_t step = std::min(fit, ceil_div(2 * most_block_rows(problem), positions));
  for_blocks(Range{0, problem.samples}.part(part, parts), step, [&](Range samples) {
    Scratch scratch;
    const Staged staged(scratch, samples, box, outputs);
    staged.positions.read(staged.tile(), problem.y, {0, staged.positions.rows()}, outputs);
    for_patches(problem, samples, box, [&](const Patch& patch) {
      body(Upstream{staged.signal, staged.origin}, patch, Range{0, patch.pixels().rows()});
    });
  });
}

inline void wide_backward(const Problem& problem) {
  const int threads = threads_for(2 * pass_cycles(problem));
  const Lattice pixels = all_inputs(problem);
  const int64_t rows = pixels.rows();
  if (problem.grad_x.data && !feeds_every_pixel(problem)) {
    Real zero = 0;
    pixels.write(problem.grad_x, {&zero, 0, 0}, {0, rows}, {0, problem.groups * problem.inputs});
  }

  // Each cut through the features packs the upstream gradient again, and each cut through the rows
  // packs the weights again and takes another copy of their gradient.
  const int64_t wanted = ceil_div(threads, problem.groups);
  int64_t feature_parts = ceil_div(problem.inputs, 128), row_parts = 1;
  if (problem.inputs < 48 * wanted) {
    const int64_t worthwhile = problem.inputs < wanted ? rows : rows / (8 * problem.num_basis);
    row_parts = std::clamp<int64_t>(worthwhile, 1, std::min(wanted, most_row_parts(problem)));
  }
  feature_parts = std::min(problem.inputs, round_up(feature_parts, ceil_div(wanted, row_parts)));

  // Half of a part's rows bounds the size of its blocks from below.
  const int64_t least_block = std::min(rows / row_parts, most_block_rows(problem) / 2);
  const bool assigns = is_pointwise(problem) && !Slab::gathers(problem, least_block);
  run_backward(
      problem, threads, problem.groups * feature_parts, row_parts,
      assigns ? Sums::kUninitialised : Sums::kZeroed,
      [&](int64_t task, int64_t part, const Table& to_weight, const Table& to_base) {
        const Range features = Range{0, problem.inputs}.part(task % feature_parts, feature_parts);
        const int64_t group = task / feature_parts;
        for_staged_patches(problem, group, part, row_parts,
                           [&](const Upstream& y, const Patch& patch, Range own) {
                             backward_patch(problem, y, patch, own, group, features, to_weight,
                                            to_base, assigns ? Write::kAssign : Write::kAdd);
                           });
      });
}

}  // namespace
}  // namespace kasam::cpu
