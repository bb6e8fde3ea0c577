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
    // Where each row is used seldom, it pays to find those that are not used at all.
    const bool trims = step.rows < 16 * problem_.num_basis;
    for_windows(entries, step, trims,
                [&](Tile to, int64_t feature, const Level& level, Range window) KASAM_LAMBDA {
                  step.tile.pad(to.data, window.size());
                  for (const auto& segment : step.tile) {
                    read_window(to.at(0, segment.column), problem_, level, window,
                                offset_in(problem_.weight, step, feature, segment), segment.count);
                  }
                  if (!entries.differenced) return;
                  for (Real *at = to.data, *end = at + (window.size() - 1) * stride; at < end;
                       at += kLanes) {
                    store(at, load(at + stride) - load(at));
                  }
                });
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
    const int64_t stride = step.tile.stride();
    for (int64_t at = 0; at < step.features.size(); ++at) {
      fill(data + at * feature_rows * stride, used_rows_ * stride);
    }
    if (!entries.has_base) return;
    point_base(step);
    fill(base, step.features.size() * stride);
  }

  void write(const Table& to_weight, const Table& to_base, const Entries& entries, const Step& step,
             Write how) const {
    if (to_weight.data) {
      for_windows(entries, step, false,
                  [&](Tile from, int64_t feature, const Level& level, Range window) KASAM_LAMBDA {
                    for (const auto& segment : step.tile) {
                      write_window(to_weight, from.at(0, segment.column), problem_, level, window,
                                   offset_in(to_weight, step, feature, segment), segment.count,
                                   how);
                    }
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
      const int64_t offset = offset_in(table, step, step.loaded.begin, segment);
      body(all.at(0, segment.column), Region{table, offset, table.input, table.output},
           step.loaded.size(), segment.count);
    }
  }

  KASAM_INLINE int64_t offset_in(const Table& table, const Step& step, int64_t feature,
                                 const ColumnTile::Segment& segment) {
    return feature * table.input + step.patch.tap_offset(segment.tap, table) +
           segment.output * table.output;
  }

  // Calls body(place in the slab, feature, level, window of the level's rows).
  template <class Body>
  KASAM_LAMBDA void for_windows(const Entries& entries, const Step& step, bool trims,
                                Body body) const {
    const Tile all{data, step.tile.stride(), 1};
    for (int64_t at = 0, unit = 0; at < step.features.size(); ++at) {
      for (int index = 0; index < problem_.num_levels; ++index, ++unit) {
        const Level& level = problem_.levels[index];
        const Reach reach = reach_of(problem_, level);
        for (int64_t row = 0; row < (gathered ? step.rows : 1); ++row) {
          const Range cells = gathered ? Range{0, 1} + entries.cell(row, unit)
                              : trims  ? entries.cells_in_use(step.rows, unit)
                                       : Range{0, reach.cells};
          const int64_t place =
              at * feature_rows + level_rows[index] + (gathered ? row * window : cells.begin);
          body(all.at(place, 0), step.features.begin + at, level,
               Range{cells.begin, cells.end + window - 1} + reach.first);
        }
      }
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
