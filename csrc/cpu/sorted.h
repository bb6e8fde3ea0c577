// The wide path's weight gradient for many rows: it takes them cell by cell, and so keeps a cell's
// sums in registers.
#pragma once

#include "blocking.h"

namespace kasam::cpu {
namespace {

// The rows of one unit in the order of their cells, each with its values, to be read as a stream.
struct SortedRows {
  struct Row {
    Real index;
    Real values[kMaxOrder + 2];  // the taps, and then the base term
  };
  struct Run {
    int32_t cell, end;
  };
  using Bits = std::conditional_t<kIsFloat, uint32_t, uint64_t>;  // what `index` holds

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
    const int64_t cells_stride = entries.cells_stride, values_stride = entries.values_stride;
    const auto counter = [&](const int32_t* keys, int lane) KASAM_LAMBDA -> int32_t& {
      return counts[int64_t(keys[lane]) * Counters + lane % Counters];
    };
    // Calls body(keys, lanes) for each vector of rows; `lanes` is a constant for the whole ones.
    const auto for_vectors = [&](auto body) KASAM_LAMBDA {
      const int32_t* keys = entries.cells + unit * kLanes;
      for (int64_t left = count / kLanes; left > 0; --left, keys += cells_stride)
        body(keys, kLanes);
      if (count % kLanes) body(keys, int(count % kLanes));
    };

    std::fill_n(counts, cells * Counters, 0);
    for_vectors([&](const int32_t* keys, int lanes) KASAM_LAMBDA {
      KASAM_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < lanes) ++counter(keys, lane);
      }
    });
    int32_t found = 0;
    for (int32_t cell = 0, end = 0; cell < cells; ++cell) {
      const int32_t begin = end;
      KASAM_UNROLL
      for (int at = 0; at < Counters; ++at) end += std::exchange(counts[cell * Counters + at], end);
      runs[found] = {cell, end};
      found += end > begin;
    }
    num_runs = found;

    const int level = int(unit % entries.levels);
    const int used = entries.taps + (entries.has_base && level == entries.levels - 1);
    const Real* values =
        entries.values +
        (unit / entries.levels * entries.per_feature() + level * entries.taps) * kLanes;
    Vector<Bits> indices = {};
    for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
    Real* __restrict out = &rows->index;
    for_vectors([&](const int32_t* keys, int lanes) KASAM_LAMBDA {
      Vec fields[8] = {(Vec)indices};
      KASAM_UNROLL
      for (int field = 1; field < 8; ++field)
        fields[field] = load(values + std::min(field - 1, used - 1) * kLanes);
      Real* places[kLanes] = {};
      for_quads(fields, [&](int lane, Quad quad) KASAM_LAMBDA {
        if (lane < lanes) store(places[lane] = out + 8 * int64_t(counter(keys, lane)++), quad);
      });
      for_quads(fields + 4, [&](int lane, Quad quad) KASAM_LAMBDA {
        if (lane < lanes) store(places[lane] + 4, quad);
      });
      indices += kLanes, values += values_stride;
    });
  }
};

// Adds a run's values times `Vectors` of its rows of `grad` to `window`, and to `base` for the tap
// after the last.
//
// `Unity` is for values that sum to one. One tap is then the rest of the whole, and takes an add in
// place of a multiply-add; some processors have spare units for those.
template <int Taps, bool Base, bool Unity, int Vectors>
KASAM_INLINE void sweep_run(const SortedRows::Row* row, const SortedRows::Row* end,
                            const Real* grad, int64_t stride, Real* window, Real* base) {
  constexpr int kWhole = 1;  // a middle tap, which is never small
  Vec sums[Taps + Base][Vectors] = {};
  const auto for_sums = [&](auto body) KASAM_LAMBDA {
    KASAM_UNROLL
    for (int tap = 0; tap < Taps + Base; ++tap) {
      KASAM_UNROLL
      for (int v = 0; v < Vectors; ++v) body(tap, v);
    }
  };
  do {
    const Real* from = grad + load<SortedRows::Bits>(&row->index) * stride;
    Vec upstream[Vectors];
    KASAM_UNROLL
    for (int v = 0; v < Vectors; ++v) upstream[v] = load(from + v * kLanes);
    for_sums([&](int tap, int v) KASAM_LAMBDA {
      sums[tap][v] += Unity && tap == kWhole ? upstream[v] : row->values[tap] * upstream[v];
    });
  } while (++row < end);
  if constexpr (Unity) {
    for_sums([&](int tap, int v) KASAM_LAMBDA {
      if (tap < Taps && tap != kWhole) sums[kWhole][v] -= sums[tap][v];
    });
  }
  for_sums([&](int tap, int v) KASAM_LAMBDA {
    put<Write::kAdd>((tap < Taps ? window + tap * stride : base) + v * kLanes, sums[tap][v]);
  });
}

template <int Taps, bool Base, bool Unity>
void sweep_unit(const SortedRows& sorted, const Real* grad, int64_t stride, Real* unit,
                Real* base) {
  constexpr int kFit = (kRegisters - 1) / (Taps + Base + 1);
  const SortedRows::Row* begin = sorted.rows;
  for (int32_t run = 0; run < sorted.num_runs; ++run) {
    const SortedRows::Row* end = sorted.rows + sorted.runs[run].end;
    Real* window = unit + sorted.runs[run].cell * stride;
    int64_t at = 0;
    const auto sweep = [&](auto vectors) KASAM_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      for (; at + kVectors * kLanes <= stride; at += kVectors * kLanes) {
        sweep_run<Taps, Base, Unity, kVectors>(begin, end, grad + at, stride, window + at,
                                               base + at);
      }
    };
    if constexpr (kFit >= 4) sweep(std::integral_constant<int, 4>{});
    if constexpr (kFit >= 2) sweep(std::integral_constant<int, 2>{});
    sweep(std::integral_constant<int, 1>{});
    begin = end;
  }
}

// A block's entries, sorted unit by unit.
class SortedBlock {
 public:
  SortedBlock(Scratch& scratch, const Problem& problem, const Blocking& block,
              const Entries& entries, const Slab& slab)
      : problem_(problem),
        entries_(entries),
        slab_(slab),
        units_(scratch.take<SortedRows>(block.features * problem.num_levels)),
        counts_(scratch.take<int32_t>(slab.feature_rows * kLanes)) {
    for (int64_t unit = 0; unit < block.features * problem.num_levels; ++unit) {
      units_[unit] = {scratch.take<SortedRows::Row>(block.rows),
                      scratch.take<SortedRows::Run>(cells_of(unit)), 0};
    }
  }

  void sort(int64_t features, int64_t rows) const {
    for (int64_t unit = 0; unit < features * entries_.levels; ++unit) {
      units_[unit].sort(entries_, unit, rows, cells_of(unit), counts_);
    }
  }

  void add_gradient(int64_t features, const Real* grad, int64_t stride) const {
    const Entries& entries = entries_;
    using Sweep = decltype(&sweep_unit<1, false, false>);
    Sweep plain, with_base;
    with_constant<1, kMaxOrder + 1>(entries.taps, [&](auto taps) KASAM_LAMBDA {
      plain = sweep_unit<decltype(taps)::value, false, false>;
      with_base = sweep_unit<decltype(taps)::value, true, false>;
    });
    if (entries.taps == 4 && entries.derivative == 0 && !problem_.scale.data) {
      plain = sweep_unit<4, false, true>, with_base = sweep_unit<4, true, true>;
    }
    for (int64_t feature = 0, unit = 0; feature < features; ++feature) {
      for (int level = 0; level < entries.levels; ++level, ++unit) {
        const int64_t first_row = feature * slab_.feature_rows + slab_.level_rows[level];
        (entries.has_base && level == entries.levels - 1 ? with_base : plain)(
            units_[unit], grad, stride, slab_.data + first_row * stride,
            entries.has_base ? slab_.base + feature * stride : slab_.data);
      }
    }
  }

 private:
  int32_t cells_of(int64_t unit) const {
    return reach_of(problem_, problem_.levels[unit % problem_.num_levels]).cells;
  }

  const Problem& problem_;
  const Entries& entries_;
  const Slab& slab_;
  SortedRows* units_;
  int32_t* counts_;
};

}  // namespace
}  // namespace kasam::cpu
