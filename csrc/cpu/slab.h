// The weights, or their gradient, of a block of features and a tile of columns, packed for the
// wide kernels.
#pragma once

#include "entries.h"
#include "patches.h"
#include "window.h"

namespace kasam::cpu {
namespace {

// A tile's row fits in registers.
constexpr int kTileVectors = std::min<int>(kRegisters / 2, std::min<int>(8, 256 / sizeof(Vec)));
constexpr int kTileWidth = kTileVectors * kLanes;

// Some of a patch's columns. Column q is output `outputs.begin + q % outputs.size()` of the
// patch's tap `q / outputs.size()`.
struct ColumnTile {
  struct Segment {
    int64_t column, count, tap, output;
  };

  int width, vectors, num_segments = 0;
  Segment segments[kTileWidth];

  ColumnTile(Range columns, Range outputs)
      : width(int(columns.size())), vectors(int(ceil_div(width, kLanes))) {
    int64_t tap = columns.begin / outputs.size(), output = columns.begin % outputs.size();
    for (int64_t column = 0; column < width; ++tap, output = 0) {
      const int64_t count = std::min(width - column, outputs.size() - output);
      segments[num_segments++] = {column, count, tap, outputs.begin + output};
      column += count;
    }
  }

  int64_t stride() const { return vectors * kLanes; }
  const Segment* begin() const { return segments; }
  const Segment* end() const { return segments + num_segments; }

  // Zeroes the lanes past the last column.
  void pad(Real* data, int64_t rows) const {
    if (width == stride()) return;
    for (int64_t row = 1; row <= rows; ++row) store(data + row * stride() - kLanes, Vec{});
  }
};

// Calls body(index, tile) for tiles of nearly equal width that cover `columns`.
template <class Body>
KASAM_INLINE void for_tiles(Range columns, Range outputs, Body body) {
  const int64_t count = ceil_div(columns.size(), kTileWidth);
  for (int64_t index = 0; index < count; ++index) {
    body(index, ColumnTile(columns.part(index, count, kLanes), outputs));
  }
}

// The largest blocks of a task. x is loaded for several blocks of features at once.
struct BlockSizes {
  int64_t rows, columns, width, features, loaded_features;

  int64_t tile_size() const { return round_up(rows, kLanes) * width; }
  int64_t tiles() const { return ceil_div(columns, kTileWidth); }
};

// One tile of one block of features. Features count within their group.
struct Step {
  const Patch& patch;
  const ColumnTile& tile;
  int64_t tile_index, rows;
  Range features, loaded;
};

// Each level of each feature is a unit. With many rows a unit holds its level's whole reach. With
// few it holds just the window of each row's cell, so that the cost does not depend on K.
class Slab {
 public:
  static bool gathers(const Problem& problem, int64_t rows) {
    return 2 * rows * problem.num_levels * (problem.order + 1) < problem.num_basis * 3 / 2;
  }

  // How many of a feature's rows the kernels are likely to touch.
  static int64_t rows_in_use(const Problem& problem, int64_t rows) {
    return gathers(problem, rows) ? rows * problem.num_levels * (problem.order + 1) + 1
                                  : problem.num_basis + 1;
  }

  Slab(Scratch& scratch, const Problem& problem, const BlockSizes& block)
      : gathered(gathers(problem, block.rows)),
        window(problem.order + 1),
        problem_(problem),
        base_tile_size_(problem.base.data ? block.loaded_features * block.width : 0),
        bases_(scratch.take<Real>(block.tiles() * base_tile_size_)) {
    const int64_t rows = block.rows, features = block.features, width = block.width;
    for (int level = 0; level < problem.num_levels; ++level) {
      level_rows[level] = int32_t(used_rows_);
      used_rows_ += gathered ? rows * window : reach_of(problem, problem.levels[level]).rows;
    }
    // The rows beyond the range are seldom read. A gap makes them a multiple of the cache's period,
    // so that the rest fill its sets evenly.
    const int64_t period = 4096 / std::gcd<int64_t>(4096, width * sizeof(Real));
    feature_rows = gathered ? used_rows_
                            : problem.num_basis + round_up(used_rows_ - problem.num_basis, period);
    data = scratch.take<Real>(features * feature_rows * width);

    if (gathered) {
      const int64_t count = round_up(rows, kLanes) * features * problem.num_levels;
      own_windows_ = scratch.take<int32_t>(count);
      for (int64_t vector = 0, at = 0; at < count; ++vector) {
        for (int64_t end = at + features * problem.num_levels * kLanes; at < end; ++at) {
          own_windows_[at] = int32_t(std::min(rows - 1, vector * kLanes + at % kLanes) * window);
        }
      }
    }
  }

  // Each entry's first row within its unit, laid out as `entries.cells`.
  const int32_t* starts(const Entries& entries) const {
    return gathered ? own_windows_ : entries.cells;
  }

  void read(const Entries& entries, const Step& step) {
    const int64_t stride = step.tile.stride();
    for_features(step, [&](Real* rows) { step.tile.pad(rows, used_rows_); });
    for_segments(entries, step, problem_.weight,
                 [&](Tile to, const Level& level, Range window, int64_t offset, int64_t columns)
                     KASAM_LAMBDA { read_window(to, problem_, level, window, offset, columns); });
    if (entries.differenced) {
      for_features(step, [&](Real* at) {
        for (Real* end = at + (used_rows_ - 1) * stride; at < end; at += kLanes) {
          store(at, load(at + stride) - load(at));
        }
      });
    }
    if (!entries.has_base) return;
    // The base weight's rows run along the features, so it moves with x, a cache line at a time.
    point_base(step);
    if (step.features.begin != step.loaded.begin) return;
    step.tile.pad(base, step.loaded.size());
    for_base_segments(step, problem_.base,
                      [](Tile to, const Region& from, int64_t rows, int64_t columns) {
                        cpu::read(to, from, rows, columns);
                      });
  }

  void clear(const Entries& entries, const Step& step) {
    for_features(step, [&](Real* rows) { fill(rows, used_rows_ * step.tile.stride()); });
    if (!entries.has_base) return;
    point_base(step);
    fill(base, step.features.size() * step.tile.stride());
  }

  void write(const Table& to_weight, const Table& to_base, const Entries& entries, const Step& step,
             Write how) const {
    if (to_weight.data) {
      for_segments(entries, step, to_weight,
                   [&](Tile from, const Level& level, Range window, int64_t offset,
                       int64_t columns) KASAM_LAMBDA {
                     write_window(to_weight, from, problem_, level, window, offset, columns, how);
                   });
    }
    if (!to_base.data || step.features.end != step.loaded.end) return;
    for_base_segments(step, to_base,
                      [how](Tile from, const Region& to, int64_t rows, int64_t columns) {
                        cpu::write(to, from, rows, columns, how);
                      });
  }

  const bool gathered;
  const int window;
  int64_t feature_rows;
  int32_t level_rows[kMaxLevels];  // where each level starts within a feature
  Real* data;
  Real* base = nullptr;  // a row for each of the step's features

 private:
  void point_base(const Step& step) {
    base = bases_ + step.tile_index * base_tile_size_ +
           (step.features.begin - step.loaded.begin) * step.tile.stride();
  }

  template <class Body>
  KASAM_LAMBDA void for_base_segments(const Step& step, const Table& table, Body body) const {
    const Tile all{bases_ + step.tile_index * base_tile_size_, step.tile.stride(), 1};
    for (const auto& segment : step.tile) {
      const int64_t offset = step.loaded.begin * table.input +
                             step.patch.tap_offset(segment.tap, table) +
                             segment.output * table.output;
      body(all.at(0, segment.column), Region{table, offset, table.input, table.output},
           step.loaded.size(), segment.count);
    }
  }

  template <class Body>
  KASAM_LAMBDA void for_features(const Step& step, Body body) const {
    for (int64_t at = 0; at < step.features.size(); ++at)
      body(data + at * feature_rows * step.tile.stride());
  }

  // Calls body(first row in the slab, feature, level, window of the level's rows).
  template <class Body>
  KASAM_LAMBDA void for_windows(const Entries& entries, Range features, int64_t rows,
                                Body body) const {
    for (int64_t at = 0, unit = 0; at < features.size(); ++at) {
      for (int index = 0; index < problem_.num_levels; ++index, ++unit) {
        const Level& level = problem_.levels[index];
        const Reach reach = reach_of(problem_, level);
        for (int64_t row = 0; row < (gathered ? rows : 1); ++row) {
          const int64_t first = reach.first + (gathered ? entries.cell(row, unit) : 0);
          body(at * feature_rows + level_rows[index] + row * window, features.begin + at, level,
               Range{first, first + (gathered ? window : reach.rows)});
        }
      }
    }
  }

  // Calls body(place in the slab, level, window, offset in `table`, columns).
  template <class Body>
  KASAM_LAMBDA void for_segments(const Entries& entries, const Step& step, const Table& table,
                                 Body body) const {
    const Tile all{data, step.tile.stride(), 1};
    for (const auto& segment : step.tile) {
      const int64_t origin =
          step.patch.tap_offset(segment.tap, table) + segment.output * table.output;
      for_windows(entries, step.features, step.rows,
                  [&](int64_t row, int64_t feature, const Level& level, Range window) KASAM_LAMBDA {
                    body(all.at(row, segment.column), level, window, origin + feature * table.input,
                         segment.count);
                  });
    }
  }

  const Problem& problem_;
  const int64_t base_tile_size_;
  Real* const bases_;
  int64_t used_rows_ = 0;
  int32_t* own_windows_ = nullptr;
};

}  // namespace
}  // namespace kasam::cpu
