// The basis arithmetic of the CPU and CUDA kernels. A type V is a float, a double or a GCC/Clang
// vector of either, so there are no branches on values.
#pragma once

#include "problem.h"

#if defined(__AVX__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

#ifdef __CUDACC__
#define KASAM_INLINE static __host__ __device__ __forceinline__
#define KASAM_UNROLL _Pragma("unroll")
#else
#define KASAM_INLINE static inline __attribute__((always_inline))
#define KASAM_UNROLL _Pragma("GCC unroll 16")
#endif

namespace kasam {

template <class V, class S>
KASAM_INLINE V splat(S value) {
  return value - V{};
}

// NaN becomes `lo`, which keeps every index in bounds.
template <class V>
KASAM_INLINE V clamp(V value, V lo, V hi) {
  value = value > lo ? value : lo;
  return value < hi ? value : hi;
}

// For magnitudes below 2^22 in float and 2^51 in double: adding `big` rounds to a whole number.
template <class S, class V>
KASAM_INLINE V floor_small(V value) {
#if defined(__AVX__) && !defined(__CUDACC__)
  if constexpr (sizeof(V) == 32 && sizeof(S) == 4) return _mm256_floor_ps(value);
  if constexpr (sizeof(V) == 32 && sizeof(S) == 8) return _mm256_floor_pd(value);
#endif
  const S big = sizeof(S) == 4 ? S(0x1.8p23) : S(0x1.8p52);
  const V nearest = (value + big) - big;
  return nearest - (nearest > value ? splat<V>(S(1)) : V{});
}

// One feature's grid at one level, in the type S that locates values on it; or each lane's.
template <class S, class V = S>
struct Grid {
  V lo, width;
  S cells;
  V cells_per_unit;
  V least, most;  // lo and hi rounded as x is, so that an x typed as `hi` is inside
};

// T is the type that x is computed in.
template <class S, class T>
KASAM_INLINE Grid<S> make_grid(double lo, double hi, int cells) {
  return {S(lo), S(hi - lo), S(cells), S(cells) / S(hi - lo), S(T(lo)), S(T(hi))};
}

// Whether float32 places values well enough. It is off by a few 1e-7 times their distance from
// zero in cells, and where the function jumps at the knots even that would show.
KASAM_INLINE bool float_can_locate(double lo, double hi, int cells, int order, int derivative,
                                   Extrapolation extrapolation) {
  const double farthest = -lo > hi ? -lo : hi;
  if (hi - lo < 1e-30 || hi - lo > 1e30) return false;
  return cells <= 64 && farthest * cells <= 64 * (hi - lo) && derivative < order &&
         extrapolation != Extrapolation::kPeriodic;
}

template <class V>
struct Position {
  V cell;       // whole; in [0, cells), or when fading in [-order - 1, cells + order]
  V offset;     // within the cell, from 0 to 1
  V overshoot;  // cells beyond the range, for linear extrapolation
  V inside;     // 1 inside the range, 0 outside it, NaN where the spline is NaN
};

// `exact_remainder(distance, width)` is fmod; it is only called for periodic splines.
template <class S, class Ends, class V, class Remainder>
KASAM_INLINE Position<V> locate(V x, const Grid<S, Ends>& grid, int order,
                                Extrapolation extrapolation, Remainder exact_remainder) {
  const V zero = {}, one = splat<V>(S(1)), cells = splat<V>(grid.cells), last = cells - S(1);
  Position<V> at;
  at.overshoot = zero;
  if (extrapolation == Extrapolation::kPeriodic) {
    V distance = exact_remainder(x - grid.lo, grid.width);
    distance = distance < zero ? distance + grid.width : distance;
    const V nearest = clamp(distance * grid.cells_per_unit, zero, cells);
    at.cell = floor_small<S>(nearest < last ? nearest : last);
    at.offset = nearest - at.cell;
    at.inside = distance == distance ? one : distance;
    return at;
  }
  const auto below = x < grid.least;
  const auto above = x > grid.most;
  const V position = (x - grid.lo) * grid.cells_per_unit;
  if (extrapolation == Extrapolation::kFade) {
    const V first = below ? splat<V>(S(-order - 1)) : zero, beyond = cells + S(order);
    const V nearest = clamp(position, above ? cells : first, above ? beyond : cells);
    const V limit = above ? beyond : (below ? -one : last);
    at.cell = floor_small<S>(nearest < limit ? nearest : limit);
    at.offset = nearest - at.cell;
  } else {
    const V nearest = clamp(position, zero, cells);
    at.cell = floor_small<S>(nearest < last ? nearest : last);
    at.offset = nearest - at.cell;
    if (extrapolation == Extrapolation::kLinear) at.overshoot = position - nearest;
  }
  at.inside = x == x ? ((below | above) ? zero : one) : x;
  return at;
}

// The factor that all bases of one derivative order share.
template <class S>
KASAM_INLINE S basis_gain(S cells_per_unit, int order, int derivative) {
  if (derivative > order) return 0;
  const S inverse_factorial[] = {S(1), S(1), S(1. / 2), S(1. / 6), S(1. / 24), S(1. / 120)};
  S gain = 1;
  KASAM_UNROLL
  for (int step = 0; step <= kMaxOrder; ++step) {
    if (step < derivative) gain *= cells_per_unit;
    if (step == order - derivative) gain *= inverse_factorial[step];
  }
  return gain;
}

// Fills values[0..Order] with `gain` times a derivative of bases cell, ..., cell + Order, where
// `gain` is `basis_gain` times any scale. Bases that a fading grid lacks are the caller's to drop.
//
// With Steps = Order - 1 and derivative >= 1 it leaves out the last differencing: values[j] then
// goes with weight[cell + j + 1] - weight[cell + j], which saves a tap.
template <class S, int Order, int Steps = Order, class V>
KASAM_INLINE void basis_values(const Position<V>& at, int derivative, Extrapolation extrapolation,
                               V gain, V* values) {
  const bool flat_outside = (extrapolation == Extrapolation::kConstant && derivative >= 1) ||
                            (extrapolation == Extrapolation::kLinear && derivative >= 2);
  values[0] = flat_outside ? gain * at.inside : gain + at.inside * S(0);
  KASAM_UNROLL
  for (int step = 1; step <= Steps; ++step) {
    V carried = {};
    if (step <= Order - derivative) {
      // Moving the last step's argument extends the polynomial along its tangent.
      const V t = step == Order ? at.offset + S(Order) * at.overshoot : at.offset;
      KASAM_UNROLL
      for (int j = 0; j < step; ++j) {
        const V lower = values[j], falling = (S(j + 1) - t) * lower;
        values[j] = j == 0 ? falling : carried + falling;
        carried = (j == step - 1 ? t : t + S(step - 1 - j)) * lower;
      }
    } else {
      KASAM_UNROLL
      for (int j = 0; j < step; ++j) {
        const V lower = values[j];
        values[j] = carried - lower;
        carried = lower;
      }
    }
    values[step] = carried;
  }
}

// silu^(d)(x) = sum over n <= d of (slope[n] x + intercept[n]) sigmoid(x)^(n + 1).
template <class S>
struct SiluDerivative {
  int order;
  S slope[kMaxSiluDerivative + 1], intercept[kMaxSiluDerivative + 1];
};

template <class S>
static inline SiluDerivative<S> make_silu_derivative(int order) {
  SiluDerivative<S> silu = {order, {1}, {}};
  for (int step = 1; step <= order && step <= kMaxSiluDerivative; ++step) {
    for (int n = step; n >= 0; --n) {
      silu.intercept[n] = step * silu.slope[n];
      silu.slope[n] = (n + 1) * silu.slope[n] - (n > 0 ? n * silu.slope[n - 1] : 0);
    }
  }
  return silu;
}

// silu(x) = x + silu(-x), and the negative side has no cancellation, so it takes
// `mirrored` = -|x|, limited to a finite value, and `sigmoid` of that.
template <class S, class V>
KASAM_INLINE V silu_value(const SiluDerivative<S>& silu, V x, V mirrored, V sigmoid) {
  const V zero = {};
  if (silu.order == 0) return mirrored * sigmoid + (x < zero ? zero : x);
  V value = zero;
  for (int n = silu.order; n >= 0; --n) {
    value = (value + (mirrored * silu.slope[n] + silu.intercept[n])) * sigmoid;
  }
  const V reflected = S(silu.order == 1) + S(silu.order % 2 ? -1 : 1) * value;
  return x == x ? (x > zero ? reflected : value) : x;
}

}  // namespace kasam
