// Evaluates bases and SiLU for a vector of values of one feature.
#pragma once

#include "simd.h"

namespace kasam::cpu {
namespace {

// exp of values in (-inf, 0], flushed to zero before it turns subnormal.
KASAM_INLINE Vec exp_of_negative(Vec x) {
  using Bits = Vector<std::conditional_t<kIsFloat, uint32_t, uint64_t>>;
  constexpr Real kLeast = kIsFloat ? -80 : -700, kRounder = kIsFloat ? 0x1.8p23 : 0x1.8p52;
  constexpr int kMantissa = kIsFloat ? 23 : 52, kTerms = kIsFloat ? 6 : 12;
  // ln 2 in two parts, the first short enough that its multiples are exact.
  constexpr Real kLn2High = 0.693359375, kLn2Low = -2.12194440054690582e-4;
  const Vec shifted = x * Real(1.4426950408889634) + kRounder, power = shifted - kRounder;
  const Vec rest = (x - power * kLn2High) - power * kLn2Low;
  // The Taylor series, as its even and odd halves: two short chains in place of one long one.
  Real coefficients[kTerms + 1] = {1};
  KASAM_UNROLL
  for (int n = 1; n <= kTerms; ++n) coefficients[n] = coefficients[n - 1] / n;
  const Vec square = rest * rest;
  Vec even = splat<Vec>(coefficients[kTerms]), odd = splat<Vec>(coefficients[kTerms - 1]);
  KASAM_UNROLL
  for (int n = kTerms - 2; n >= 0; n -= 2) {
    even = even * square + coefficients[n];
    if (n > 0) odd = odd * square + coefficients[n - 1];
  }
  const Vec series = even + odd * rest;
  const Vec scaled = (Vec)((Bits)series + ((Bits)shifted << kMantissa));
  return x > kLeast ? scaled : Vec{};
}

struct Sigmoid {
  Vec mirrored, value;
};

KASAM_INLINE Sigmoid mirrored_sigmoid(Vec x) {
  const Vec least = splat<Vec>(Real(-1000));
  Vec mirrored = x < -x ? x : -x;
  mirrored = mirrored > least ? mirrored : least;
  const Vec exp = exp_of_negative(mirrored);
  return {mirrored, exp / (exp + Real(1))};
}

KASAM_INLINE Vec silu(const SiluDerivative<Real>& derivative, Vec x, const Sigmoid& sigmoid) {
  return silu_value(derivative, x, sigmoid.mirrored, sigmoid.value);
}

// Writes each vector of x, activated and times any `scale`, `stride` after the one before.
inline void apply_silu(const SiluDerivative<Real>& derivative, const Real* x, const Real* scale,
                       int64_t count, Real* __restrict out, int64_t stride) {
  for (int64_t at = 0; at < count; at += kLanes, out += stride) {
    const Vec value = load(x + at), term = silu(derivative, value, mirrored_sigmoid(value));
    store(out, scale ? term * load(scale + at) : term);
  }
}

// The cells that `locate` can return, and so the window of weight rows that a level can touch.
struct Reach {
  int32_t first, cells, rows;
};

inline Reach reach_of(const Problem& problem, const Level& level) {
  const int margin = problem.extrapolation == Extrapolation::kFade ? problem.order + 1 : 0;
  return {-margin, level.cells + 2 * margin, level.cells + 2 * margin + problem.order};
}

KASAM_INLINE std::pair<double, double> range_of(const Problem& problem, int64_t channel) {
  const Bounds& bounds = problem.bounds;
  if (!bounds.data) return {problem.lo, problem.hi};
  const auto ends = [&](const auto* data) KASAM_LAMBDA {
    return std::pair<double, double>{data[channel * bounds.channel],
                                     data[channel * bounds.channel + bounds.end]};
  };
  return bounds.dtype == DType::kFloat64 ? ends(static_cast<double*>(bounds.data))
                                         : ends(static_cast<float*>(bounds.data));
}

// One feature's grid at one level.
class Locator {
 public:
  // `derivative` is the highest that will be evaluated.
  Locator(const Problem& problem, int64_t channel, const Level& level, int derivative)
      : order_(problem.order), extrapolation_(problem.extrapolation) {
    const auto [lo, hi] = range_of(problem, channel);
    grid_ = make_grid<Real, Real>(lo, hi, level.cells);
    in_double_ =
        kIsFloat && !float_can_locate(lo, hi, level.cells, order_, derivative, extrapolation_);
    if (in_double_) precise_ = make_grid<double, Real>(lo, hi, level.cells);
  }

  Real gain(int derivative) const { return basis_gain(grid_.cells_per_unit, order_, derivative); }

  KASAM_LAMBDA Position<Vec> operator()(Vec x) const {
    if (in_double_) return locate_in_double(x);
    return locate(x, grid_, order_, extrapolation_, Remainder{});
  }

 private:
  struct Remainder {
    template <class V, class S>
    KASAM_LAMBDA V operator()(V distance, S width) const {
      if constexpr (sizeof(S) == 4) return distance;  // periodic splines are located in double
      const V turns = distance / width;
      V rest = distance - floor_small<S>(turns) * width;
      const auto far = turns * turns >= S(0x1p40);
      int64_t any_far = 0;
      for (int lane = 0; lane < kLanesOf<V>; ++lane) any_far |= far[lane];
      for (int lane = 0; any_far && lane < kLanesOf<V>; ++lane) {
        if (far[lane]) rest[lane] = std::fmod(distance[lane], width);
      }
      return rest;
    }
  };

  // By halves, since compilers split comparisons of vectors wider than a register into scalars.
  __attribute__((noinline)) Position<Vec> locate_in_double(Vec x) const {
    constexpr int kHalf = kLanes / 2;
    using Doubles = Vector<double, kHalf>;
    const auto half = [&](auto values) KASAM_LAMBDA {
      return locate(__builtin_convertvector(values, Doubles), precise_, order_, extrapolation_,
                    Remainder{});
    };
    const auto both = [](Doubles low, Doubles high) KASAM_LAMBDA {
      using Reals = Vector<Real, kHalf>;
      return join(__builtin_convertvector(low, Reals), __builtin_convertvector(high, Reals));
    };
    const Position<Doubles> low = half(lanes_of<0, kHalf>(x)),
                            high = half(lanes_of<kHalf, kHalf>(x));
    return {both(low.cell, high.cell), both(low.offset, high.offset),
            both(low.overshoot, high.overshoot), both(low.inside, high.inside)};
  }

  int order_;
  Extrapolation extrapolation_;
  bool in_double_;
  Grid<Real> grid_;
  Grid<double> precise_{};
};

KASAM_INLINE Indices cell_of(const Position<Vec>& at) {
  return __builtin_convertvector(at.cell, Indices);
}

}  // namespace
}  // namespace kasam::cpu
