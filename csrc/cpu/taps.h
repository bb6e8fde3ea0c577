// Each value's rows of the weight and their factors, for kernels that read it where it lies.
#pragma once

#include "entries.h"

namespace kasam::cpu {
namespace {

// A weighted sum of `Count` contiguous rows of T.
template <int Count, class T>
struct Blend {
  T* rows[Count];
  Real factors[Count];
  const int32_t* bases;  // where known, each row's basis, kLanes after the one before

  template <class V>
  KASAM_LAMBDA V at(int64_t column, V sum) const {
    KASAM_UNROLL
    for (int index = 0; index < Count; ++index)
      sum += factors[index] * load_as<V>(rows[index] + column);
    return sum;
  }

  KASAM_LAMBDA void add_to(Real* __restrict out, int64_t count) const {
    for_row_chunks(0, count, [&](int64_t column, auto zero) KASAM_LAMBDA {
      // A short row is often added to again at once, so it joins last.
      if constexpr (sizeof zero < sizeof(Vec)) {
        put<Write::kAdd>(out + column, at(column, -zero));
      } else {
        store(out + column, at(column, load(out + column)));
      }
    });
  }

  KASAM_LAMBDA Real dot(const Real* with, int64_t count) const {
    int64_t column = 0;
    Real sum = 0;
    if (count >= 2 * kLanes) {
      Vec even = {}, odd = {};
      for (; column + 2 * kLanes <= count; column += 2 * kLanes) {
        even += at(column, -Vec{}) * load(with + column);
        odd += at(column + kLanes, -Vec{}) * load(with + column + kLanes);
      }
      sum = sum_lanes(even + odd);
    }
    for_row_chunks(column, count, [&](int64_t first, auto zero) KASAM_LAMBDA {
      sum += sum_lanes(at(first, -zero) * load<decltype(zero)>(with + first));
    });
    return sum;
  }

  // Adds `from`, times each factor, to that factor's row.
  KASAM_LAMBDA void spread(const Real* from, int64_t count) const {
    for_row_chunks(0, count, [&](int64_t column, auto zero) KASAM_LAMBDA {
      const auto chunk = load<decltype(zero)>(from + column);
      KASAM_UNROLL
      for (int index = 0; index < Count; ++index)
        put<Write::kAdd>(rows[index] + column, factors[index] * chunk);
    });
  }
};

template <class T>
KASAM_INLINE Blend<1, T> scaled_row(T* row, Real factor) {
  return {{row}, {factor}, nullptr};
}

// Entries without a base term, and beside each of their values its row of the weight. A basis that
// a fading grid lacks has a factor of zero.
class Taps {
 public:
  Taps(Scratch& scratch, const Problem& problem, int64_t features, int64_t rows, int derivative)
      : problem_(problem),
        entries_(scratch, problem, features, rows, derivative, false, false),
        rows_(scratch.take<int32_t>(ceil_div(rows, kLanes) * entries_.values_stride)) {}

  void locate(int64_t feature, Range channels, const Real* x, const Real* scale,
              int64_t rows) const {
    entries_.locate_feature(problem_, feature, channels, x, scale, rows);
    const int taps = entries_.taps;
    const bool periodic = problem_.extrapolation == Extrapolation::kPeriodic;
    for (int index = 0; index < entries_.levels; ++index) {
      const Level level = problem_.levels[index];
      const int32_t first = reach_of(problem_, level).first;
      const int64_t unit = feature * entries_.levels + index;
      for (int64_t vector = 0; vector * kLanes < rows; ++vector) {
        Indices row =
            load<Indices>(entries_.cells + vector * entries_.cells_stride + unit * kLanes) + first;
        int64_t at = vector * entries_.values_stride + unit * taps * kLanes;
        for (int tap = 0; tap < taps; ++tap, row += 1, at += kLanes) {
          if (periodic) row = row == level.num_basis ? Indices{} : row;
          const Indices stored = clamp(row, Indices{}, level.num_basis - 1 + Indices{});
          store(rows_ + at, stored + level.first_row);
          using Mask = decltype(Vec{} == Vec{});
          store(entries_.values + at,
                load<Mask>(entries_.values + at) & __builtin_convertvector(stored == row, Mask));
        }
      }
    }
  }

  // A row's taps, from the first feature's on, each kLanes after the one before.
  std::pair<const int32_t*, const Real*> of_row(uint64_t row) const {
    const int64_t at = row / kLanes * entries_.values_stride + row % kLanes;
    return {rows_ + at, entries_.values + at};
  }

 private:
  const Problem& problem_;
  const Entries entries_;
  int32_t* const rows_;
};

}  // namespace
}  // namespace kasam::cpu
