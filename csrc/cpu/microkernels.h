// The inner loops of the wide path: vector lanes run over a tile's columns.
//
// `Taps` is the number of taps where that is worth fixing, for cubic splines, and otherwise 0.
#pragma once

#include "slab.h"

namespace kasam::cpu {
namespace {

// y[r] = start[r * start_stride] + the sum of row `rows.begin + r`'s entries times their slab rows.
template <int Vectors, int Taps>
void forward_tile(const Entries& entries, const Slab& slab, int64_t features, Range rows,
                  const Real* start, int64_t start_stride, Real* y) {
  // Enough rows at once to keep eight sums in flight.
  constexpr int kFit = kRegisters * 3 / 4 / Vectors;
  constexpr int kRows = std::min(kLanes, Vectors == 1 && kFit >= 8 ? 8
                                         : kFit >= 4               ? 4
                                         : kFit >= 2               ? 2
                                                                   : 1);
  constexpr int kStride = Vectors * kLanes;
  const int taps = Taps ? Taps : entries.taps, levels = Taps ? 1 : entries.levels;
  const bool has_base = entries.has_base;
  const int64_t feature_stride = slab.feature_rows * kStride;
  const int32_t* all_starts = slab.starts(entries);

  for (uint64_t row = rows.begin; row < uint64_t(rows.end);
       row += kRows, start += kRows * start_stride, y += kRows * kStride) {
    Vec sums[kRows][Vectors];
    const auto add = [&](int r, Real factor, const Real* weights) KASAM_LAMBDA {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * load(weights + v * kLanes);
    };
    KASAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = load(start + r * start_stride + v * kLanes);
    }
    const int32_t* starts = all_starts + row / kLanes * entries.cells_stride + row % kLanes;
    const Real* values = entries.values + row / kLanes * entries.values_stride + row % kLanes;
    const Real *weights = slab.data, *base = slab.base;
    for (int64_t feature = 0; feature < features; ++feature, weights += feature_stride) {
      for (int level = 0; level < levels; ++level, starts += kLanes, values += taps * kLanes) {
        const Real* unit = Taps ? weights : weights + int64_t(slab.level_rows[level]) * kStride;
        const Real* windows[kRows];
        KASAM_UNROLL
        for (int r = 0; r < kRows; ++r) windows[r] = unit + int64_t(starts[r]) * kStride;
        KASAM_UNROLL_BY_4
        for (int tap = 0; tap < taps; ++tap) {
          KASAM_UNROLL
          for (int r = 0; r < kRows; ++r)
            add(r, values[tap * kLanes + r], windows[r] + tap * kStride);
        }
      }
      if (has_base) {
        KASAM_UNROLL
        for (int r = 0; r < kRows; ++r) add(r, values[r], base);
        values += kLanes, base += kStride;
      }
    }
    KASAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) store(y + r * kStride + v * kLanes, sums[r][v]);
    }
  }
}

constexpr int kMostBlockFeatures = 64;

// out[feature][row] += the sum of the entry's values times the dots of their slab rows with
// grad[row].
template <int Vectors, int Taps>
void input_gradient_tile(const Entries& entries, const Slab& slab, int64_t features, int64_t rows,
                         const Real* grad, Tile out) {
  constexpr int kStride = Vectors * kLanes;
  const int taps = Taps ? Taps : entries.taps, levels = Taps ? 1 : entries.levels;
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
        for (int level = 0; level < levels; ++level, starts += kLanes, values += taps * kLanes) {
          const Real* window =
              weights + int64_t((Taps ? 0 : slab.level_rows[level]) + *starts) * kStride;
          KASAM_UNROLL_BY_4
          for (int tap = 0; tap < taps; ++tap)
            sum += values[tap * kLanes] * dot(window + tap * kStride);
        }
        if (has_base) {
          sum += *values * dot(base);
          values += kLanes, base += kStride;
        }
        partial[feature][lane] = sum;
      }
    }
    for (int64_t feature = 0; feature < features; ++feature) {
      put<Write::kAdd>(&out(vector * kLanes, feature), sum_each(partial[feature]));
    }
  }
}

// Adds each entry's values times grad[row] to its slab rows, a row at a time.
template <int Vectors>
void scatter_gradient_tile(const Entries& entries, const Slab& slab, int64_t features, int64_t rows,
                           const Real* grad) {
  constexpr int kStride = Vectors * kLanes;
  const int taps = entries.taps, levels = entries.levels;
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
      for (int level = 0; level < levels; ++level, starts += kLanes, values += taps * kLanes) {
        Real* window = sums + int64_t(slab.level_rows[level] + *starts) * kStride;
        KASAM_UNROLL_BY_4
        for (int tap = 0; tap < taps; ++tap) add(values[tap * kLanes], window + tap * kStride);
      }
      if (has_base) {
        add(*values, base);
        values += kLanes, base += kStride;
      }
    }
  }
}

// The rows of one unit in the order of their cells.
struct SortedRows {
  struct Row {
    uint32_t index, entry;  // entry: its place among the unit's values
  };
  struct Run {
    int32_t cell, end;
  };
  Row* rows;
  Run* runs;
  int32_t num_runs;

  // A counting sort. `counts` has room for kLanes counters a cell: where the rows are many, each
  // lane has its own, since updates of one counter wait for each other.
  void sort(const Entries& entries, int64_t unit, int64_t count, int32_t cells, int32_t* counts) {
    count >= 2 * kLanes* cells ? sort_with<kLanes>(entries, unit, count, cells, counts)
                               : sort_with<1>(entries, unit, count, cells, counts);
  }

 private:
  template <int Counters>
  void sort_with(const Entries& entries, int64_t unit, int64_t count, int32_t cells,
                 int32_t* __restrict counts) {
    const auto for_rows = [&](auto body) KASAM_LAMBDA {
      const int32_t* keys = entries.cells + unit * kLanes;
      const int64_t cells_stride = entries.cells_stride;
      const auto values_stride = uint32_t(entries.values_stride);
      uint32_t row = 0, entry = 0;
      const auto visit = [&](uint32_t lane) KASAM_LAMBDA {
        body(counts[int64_t(keys[lane]) * Counters + lane % Counters],
             Row{row + lane, entry + lane});
      };
      for (; row + kLanes <= count; row += kLanes, entry += values_stride, keys += cells_stride) {
        KASAM_UNROLL
        for (uint32_t lane = 0; lane < kLanes; ++lane) visit(lane);
      }
      for (uint32_t lane = 0; row + lane < count; ++lane) visit(lane);
    };
    std::fill_n(counts, cells * Counters, 0);
    for_rows([&](int32_t& counter, Row) KASAM_LAMBDA { ++counter; });
    int32_t found = 0;
    for (int32_t cell = 0, end = 0; cell < cells; ++cell) {
      const int32_t begin = end;
      KASAM_UNROLL
      for (int at = 0; at < Counters; ++at) end += std::exchange(counts[cell * Counters + at], end);
      runs[found] = {cell, end};
      found += end > begin;
    }
    num_runs = found;
    Row* __restrict out = rows;
    for_rows([&](int32_t& counter, Row row) KASAM_LAMBDA { out[counter++] = row; });
  }
};

// Adds a run's values times its rows of `grad` to `window`, and to `base` for the tap after the
// last if `Base`, with every sum in a register.
template <int Taps, bool Base, int Vectors>
KASAM_INLINE void add_run(const SortedRows::Row* row, const SortedRows::Row* end,
                          const Real* values, const Real* grad, int64_t stride, Real* window,
                          Real* base) {
  Vec sums[Taps + Base][Vectors];
  const auto place = [&](int tap, int v) KASAM_LAMBDA {
    return (tap < Taps ? window + tap * stride : base) + v * kLanes;
  };
  KASAM_UNROLL
  for (int tap = 0; tap < Taps + Base; ++tap) {
    KASAM_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[tap][v] = load(place(tap, v));
  }
  do {
    Vec upstream[Vectors];
    const Real *from = grad + row->index * stride, *factors = values + row->entry;
    KASAM_UNROLL
    for (int v = 0; v < Vectors; ++v) upstream[v] = load(from + v * kLanes);
    KASAM_UNROLL
    for (int tap = 0; tap < Taps + Base; ++tap) {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[tap][v] += factors[tap * kLanes] * upstream[v];
    }
  } while (++row < end);
  KASAM_UNROLL
  for (int tap = 0; tap < Taps + Base; ++tap) {
    KASAM_UNROLL
    for (int v = 0; v < Vectors; ++v) store(place(tap, v), sums[tap][v]);
  }
}

template <int Taps, bool Base>
void sorted_gradient_tile(const SortedRows& sorted, const Real* values, const Real* grad,
                          int64_t stride, Real* unit, Real* base) {
  constexpr int kFit = (kRegisters - 1) / (Taps + Base + 1);
  constexpr int kVectors = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  const SortedRows::Row* begin = sorted.rows;
  for (int32_t run = 0; run < sorted.num_runs; ++run) {
    const SortedRows::Row* end = sorted.rows + sorted.runs[run].end;
    Real* window = unit + sorted.runs[run].cell * stride;
    int64_t at = 0;
    const auto sweep = [&](auto vectors) KASAM_LAMBDA {
      for (constexpr int kStep = decltype(vectors)::value * kLanes; at + kStep <= stride;
           at += kStep) {
        add_run<Taps, Base, decltype(vectors)::value>(begin, end, values, grad + at, stride,
                                                      window + at, base + at);
      }
    };
    if constexpr (kVectors >= 4) sweep(std::integral_constant<int, 4>{});
    if constexpr (kVectors >= 2) sweep(std::integral_constant<int, 2>{});
    sweep(std::integral_constant<int, 1>{});
    begin = end;
  }
}

}  // namespace
}  // namespace kasam::cpu
