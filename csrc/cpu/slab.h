// The weights, or their gradient, of a block of features and a tile of columns, packed for the
// wide kernels.
#pragma once

#include "entries.h"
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

  Slab(Scratch& scratch, const Problem& problem, int64_t features, int64_t rows, int64_t width)
      : gathered(gathers(problem, rows)), window(problem.order + 1), problem_(problem) {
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
    base = scratch.take<Real>(features * width);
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

  // `features` count within the group.
  void read(const Entries& entries, const Patch& patch, const ColumnTile& tile, Range features,
            int64_t rows) const {
    const int64_t stride = tile.stride();
    for_features(tile, features, [&](Real* rows) { tile.pad(rows, used_rows_); });
    for_windows(entries, patch, tile, features, rows, problem_.weight,
                [&](Tile to, const Level& level, Range window, int64_t offset, int64_t columns)
                    KASAM_LAMBDA { read_window(to, problem_, level, window, offset, columns); });
    if (entries.differenced) {
      for_features(tile, features, [&](Real* at) {
        for (Real* end = at + (used_rows_ - 1) * stride; at < end; at += kLanes) {
          store(at, load(at + stride) - load(at));
        }
      });
    }
    if (!entries.has_base) return;
    tile.pad(base, features.size());
    for (const auto& segment : tile) {
      cpu::read({base + segment.column, stride, 1},
                base_region(problem_.base, patch, segment, features), features.size(),
                segment.count);
    }
  }

  void clear(const ColumnTile& tile, Range features) const {
    for_features(tile, features, [&](Real* rows) { fill(rows, used_rows_ * tile.stride()); });
    fill(base, features.size() * tile.stride());
  }

  void write(const Table& to_weight, const Table& to_base, const Entries& entries,
             const Patch& patch, const ColumnTile& tile, Range features, int64_t rows,
             Write how) const {
    if (to_weight.data) {
      for_windows(entries, patch, tile, features, rows, to_weight,
                  [&](Tile from, const Level& level, Range window, int64_t offset,
                      int64_t columns) KASAM_LAMBDA {
                    write_window(to_weight, from, problem_, level, window, offset, columns, how);
                  });
    }
    if (!to_base.data) return;
    for (const auto& segment : tile) {
      cpu::write(base_region(to_base, patch, segment, features),
                 {base + segment.column, tile.stride(), 1}, features.size(), segment.count, how);
    }
  }

  const bool gathered;
  const int window;
  int64_t feature_rows;
  int32_t level_rows[kMaxLevels];  // where each level starts within a feature
  Real *data, *base;

 private:
  static Region base_region(const Table& table, const Patch& patch,
                            const ColumnTile::Segment& segment, Range features) {
    const int64_t offset = features.begin * table.input + patch.tap_offset(segment.tap, table) +
                           segment.output * table.output;
    return {table, offset, table.input, table.output};
  }

  template <class Body>
  KASAM_LAMBDA void for_features(const ColumnTile& tile, Range features, Body body) const {
    for (int64_t at = 0; at < features.size(); ++at) body(data + at * feature_rows * tile.stride());
  }

  template <class Body>
  KASAM_LAMBDA void for_windows(const Entries& entries, const Patch& patch, const ColumnTile& tile,
                                Range features, int64_t rows, const Table& table, Body body) const {
    const Tile all{data, tile.stride(), 1};
    for (const auto& segment : tile) {
      const int64_t origin = patch.tap_offset(segment.tap, table) + segment.output * table.output;
      for (int64_t feature = 0, unit = 0; feature < features.size(); ++feature) {
        const int64_t offset = origin + (features.begin + feature) * table.input;
        for (int index = 0; index < problem_.num_levels; ++index, ++unit) {
          const Level& level = problem_.levels[index];
          const Reach reach = reach_of(problem_, level);
          const Tile place = all.at(feature * feature_rows + level_rows[index], segment.column);
          for (int64_t row = 0; row < (gathered ? rows : 1); ++row) {
            const int64_t first = reach.first + (gathered ? entries.cell(row, unit) : 0);
            body(place.at(row * window, 0), level,
                 {first, first + (gathered ? window : reach.rows)}, offset, segment.count);
          }
        }
      }
    }
  }

  const Problem& problem_;
  int64_t used_rows_ = 0;
  int32_t* own_windows_ = nullptr;
};

}  // namespace
}  // namespace kasam::cpu
