// The wide path's inner loops that take rows in their own order. Lanes run over a tile's columns.
//
// `OneLevel` promises that there is one level, which saves a sixth of the time.
#pragma once

#include "slab.h"

namespace kasam::cpu {
namespace {

// y[r] = the sum of row `rows.begin + r`'s entries times their slab rows, plus
// start[r * start_stride] unless `start` is null.
template <int Vectors, int Taps, bool OneLevel>
__attribute__((noinline)) void forward_tile(const Entries& entries, const Slab& slab,
                                            int64_t features, Range rows, const Real* start,
                                            int64_t start_stride, Real* y) {
  // Enough rows at once to keep eight sums in flight.
  constexpr int kFit = kRegisters * 3 / 4 / Vectors;
  constexpr int kRows = std::min(kLanes, Vectors == 1 && kFit >= 8 ? 8
                                         : kFit >= 4               ? 4
                                         : kFit >= 2               ? 2
                                                                   : 1);
  constexpr int kStride = Vectors * kLanes;
  const int levels = OneLevel ? 1 : entries.levels;
  const bool has_base = entries.has_base;
  const int64_t feature_stride = slab.feature_rows * kStride;
  const int32_t* all_starts = slab.starts(entries);

  for (uint64_t row = rows.begin; row < uint64_t(rows.end); row += kRows, y += kRows * kStride) {
    Vec sums[kRows][Vectors] = {};
    const auto add = [&](int r, Real factor, const Real* weights) KASAM_LAMBDA {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * load(weights + v * kLanes);
    };
    if (start) {
      KASAM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        KASAM_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = load(start + r * start_stride + v * kLanes);
      }
      start += kRows * start_stride;
    }
    const int32_t* starts = all_starts + row / kLanes * entries.cells_stride + row % kLanes;
    const Real* values = entries.values + row / kLanes * entries.values_stride + row % kLanes;
    const Real *weights = slab.data, *base = slab.base;
    for (int64_t feature = 0; feature < features; ++feature, weights += feature_stride) {
      // The base term goes first, because its loads need not wait for the cell.
      if (has_base) {
        KASAM_UNROLL
        for (int r = 0; r < kRows; ++r) add(r, values[levels * Taps * kLanes + r], base);
        base += kStride;
      }
      for (int level = 0; level < levels; ++level, starts += kLanes, values += Taps * kLanes) {
        const Real* unit = OneLevel ? weights : weights + int64_t(slab.level_rows[level]) * kStride;
        const Real* windows[kRows];
        KASAM_UNROLL
        for (int r = 0; r < kRows; ++r) windows[r] = unit + int64_t(starts[r]) * kStride;
        KASAM_UNROLL
        for (int tap = 0; tap < Taps; ++tap) {
          KASAM_UNROLL
          for (int r = 0; r < kRows; ++r)
            add(r, values[tap * kLanes + r], windows[r] + tap * kStride);
        }
      }
      values += has_base * kLanes;
    }
    KASAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) store(y + r * kStride + v * kLanes, sums[r][v]);
    }
  }
}

// Calls body(vectors, taps, one_level) with the template arguments that fit a tile and its entries.
template <class Body>
KASAM_INLINE void with_form(const ColumnTile& tile, const Entries& entries, Body body) {
  with_constant<1, kTileVectors>(tile.vectors, [&](auto vectors) KASAM_LAMBDA {
    with_constant<1, kMaxOrder + 1>(entries.taps, [&](auto taps) KASAM_LAMBDA {
      // Whole tiles and cubic splines are worth a build of their own.
      constexpr int kVectors = decltype(vectors)::value, kTaps = decltype(taps)::value;
      if constexpr (kVectors == kTileVectors || kTaps == 3 || kTaps == 4) {
        if (entries.levels == 1) return body(vectors, taps, std::true_type{});
      }
      body(vectors, taps, std::false_type{});
    });
  });
}

constexpr int kMostBlockFeatures = 64;

// out[feature][row] += the sum of the entry's values times the dots of their slab rows with
// grad[row].
template <int Vectors, int Taps, bool OneLevel>
__attribute__((noinline)) void input_gradient_tile(const Entries& entries, const Slab& slab,
                                                   int64_t features, int64_t rows, const Real* grad,
                                                   Tile out) {
  constexpr int kStride = Vectors * kLanes;
  const int levels = OneLevel ? 1 : entries.levels;
  const bool has_base = entries.has_base;
  const int64_t feature_stride = slab.feature_rows * kStride;
  const int32_t* all_starts = slab.starts(entries);
  Vec partial[kMostBlockFeatures][kLanes];

  for (int64_t vector = 0; vector * kLanes < rows; ++vector) {
    const int lanes = int(std::min<int64_t>(kLanes, rows - vector * kLanes));
    if (lanes < kLanes) std::memset(partial, 0, features * sizeof partial[0]);
    for (int lane = 0; lane < lanes; ++lane, grad += kStride) {
      Vec upstream[Vectors];
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) upstream[v] = load(grad + v * kLanes);
      const auto dot = [&](const Real* weights) KASAM_LAMBDA {
        Vec sum = upstream[0] * load(weights);
        KASAM_UNROLL
        for (int v = 1; v < Vectors; ++v) sum += upstream[v] * load(weights + v * kLanes);
        return sum;
      };
      const int32_t* starts = all_starts + vector * entries.cells_stride + lane;
      const Real* values = entries.values + vector * entries.values_stride + lane;
      const Real *weights = slab.data, *base = slab.base;
      for (int64_t feature = 0; feature < features; ++feature, weights += feature_stride) {
        Vec sum = {};
        if (has_base) sum = values[levels * Taps * kLanes] * dot(base), base += kStride;
        for (int level = 0; level < levels; ++level, starts += kLanes, values += Taps * kLanes) {
          const Real* window =
              weights + int64_t((OneLevel ? 0 : slab.level_rows[level]) + *starts) * kStride;
          KASAM_UNROLL
          for (int tap = 0; tap < Taps; ++tap)
            sum += values[tap * kLanes] * dot(window + tap * kStride);
        }
        values += has_base * kLanes;
        partial[feature][lane] = sum;
      }
    }
    for (int64_t feature = 0; feature < features; ++feature) {
      put<Write::kAdd>(&out(vector * kLanes, feature), sum_each(partial[feature]));
    }
  }
}

// Adds each entry's values times grad[row] to its slab rows, a row at a time.
template <int Vectors, int Taps>
void scatter_gradient_tile(const Entries& entries, const Slab& slab, int64_t features, int64_t rows,
                           const Real* grad) {
  constexpr int kStride = Vectors * kLanes;
  const int levels = entries.levels;
  const bool has_base = entries.has_base;
  const int64_t feature_stride = slab.feature_rows * kStride;
  for (uint64_t row = 0; row < uint64_t(rows); ++row, grad += kStride) {
    Vec upstream[Vectors];
    KASAM_UNROLL
    for (int v = 0; v < Vectors; ++v) upstream[v] = load(grad + v * kLanes);
    const auto add = [&](Real factor, Real* to) KASAM_LAMBDA {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) put<Write::kAdd>(to + v * kLanes, factor * upstream[v]);
    };
    const int32_t* starts =
        slab.starts(entries) + row / kLanes * entries.cells_stride + row % kLanes;
    const Real* values = entries.values + row / kLanes * entries.values_stride + row % kLanes;
    Real *sums = slab.data, *base = slab.base;
    for (int64_t feature = 0; feature < features; ++feature, sums += feature_stride) {
      for (int level = 0; level < levels; ++level, starts += kLanes, values += Taps * kLanes) {
        Real* window = sums + int64_t(slab.level_rows[level] + *starts) * kStride;
        KASAM_UNROLL
        for (int tap = 0; tap < Taps; ++tap) add(values[tap * kLanes], window + tap * kStride);
      }
      if (has_base) {
        add(*values, base);
        values += kLanes, base += kStride;
      }
    }
  }
}

}  // namespace
}  // namespace kasam::cpu
