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

// How many channels from `first` on, up to `most`, have its range.
inline int64_t channels_alike(const Problem& problem, int64_t first, int64_t most) {
  if (!problem.bounds.data) return most;
  const auto range = range_of(problem, first);
  int64_t count = 1;
  while (count < most && range_of(problem, first + count) == range) ++count;
  return count;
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
        !kIsFloat || !float_can_locate(lo, hi, level.cells, order_, derivative, extrapolation_);
    if (in_double_) precise_ = make_grid<double, Real>(lo, hi, level.cells);
  }

  Real gain(int derivative) const { return basis_gain(grid_.cells_per_unit, order_, derivative); }

  // Calls body(row, position, cells from `first`) for each vector of `rows`, and then the next body
  // likewise. Locating runs a batch ahead of the loads that depend on it, so the two overlap.
  template <class... Bodies>
  KASAM_LAMBDA void for_located(const Real* x, int64_t rows, int32_t first,
                                Bodies... bodies) const {
    constexpr int kBatch = 16;
    Position<Vec> positions[kBatch];
    int32_t cells[kBatch * kLanes];
    for_blocks({0, ceil_div(rows, kLanes)}, kBatch, [&](Range batch) KASAM_LAMBDA {
      locate_batch(x + batch.begin * kLanes, batch.size(), first, positions, cells);
      const auto run = [&](auto body) KASAM_LAMBDA {
        for (int64_t at = 0; at < batch.size(); ++at) {
          body((batch.begin + at) * kLanes, positions[at], cells + at * kLanes);
        }
      };
      (run(bodies), ...);
    });
  }

 private:
  // Exact up to 2^20 turns, which takes no division.
  struct NearRemainder {
    double inverse_width;

    template <class V, class S>
    KASAM_LAMBDA V operator()(V distance, S width) const {
      const V rest = distance - floor_small<S>(distance * S(inverse_width)) * width;
      return rest >= width ? rest - width : rest;
    }
  };

  struct AnyRemainder {
    template <class V, class S>
    V operator()(V distance, S width) const {
      for (int lane = 0; lane < kLanesOf<V>; ++lane)
        distance[lane] = std::fmod(distance[lane], width);
      return distance;
    }
  };

  __attribute__((noinline)) void locate_batch(const Real* x, int64_t vectors, int32_t first,
                                              Position<Vec>* __restrict positions,
                                              int32_t* __restrict cells) const {
    const auto run = [&](const auto grid, Extrapolation extrapolation,
                         auto remainder) KASAM_LAMBDA {
      for (int64_t at = 0, order = order_; at < vectors; ++at) {
        const Position<Vec> found =
            locate_vector(load(x + at * kLanes), grid, int(order), extrapolation, remainder);
        // Field by field: GCC copies a whole struct through the stack.
        positions[at].offset = found.offset, positions[at].overshoot = found.overshoot;
        positions[at].inside = found.inside;
        store(cells + at * kLanes, __builtin_convertvector(found.cell, Indices) - first);
      }
    };
    with_constant<0, int(Extrapolation::kPeriodic)>(
        int(extrapolation_), [&](auto index) KASAM_LAMBDA {
          constexpr auto kExtrapolation = Extrapolation(decltype(index)::value);
          if constexpr (kExtrapolation == Extrapolation::kPeriodic) {
            if (are_near(x, vectors))
              return run(precise_, kExtrapolation, NearRemainder{1 / precise_.width});
          } else if constexpr (kIsFloat) {
            if (!in_double_) return run(grid_, kExtrapolation, AnyRemainder{});
          }
          run(precise_, kExtrapolation, AnyRemainder{});
        });
  }

  KASAM_LAMBDA bool are_near(const Real* x, int64_t vectors) const {
    const Real reach = Real(0x1p20 * precise_.width - std::abs(precise_.lo));
    Vec far = {};
    for (int64_t at = 0; at < vectors; ++at) {
      const Vec value = load(x + at * kLanes);
      far = (value < -value ? -value : value) > reach ? splat<Vec>(Real(1)) : far;
    }
    return sum_lanes(far) == 0 && precise_.width > 1e-300;
  }

  template <class S, class Remainder>
  KASAM_INLINE Position<Vec> locate_vector(Vec x, const Grid<S>& grid, int order,
                                           Extrapolation extrapolation, Remainder remainder) {
    if constexpr (std::is_same_v<S, Real>) {
      return locate(x, grid, order, extrapolation, remainder);
    } else {
      // By halves, since compilers split comparisons of vectors wider than a register into scalars.
      constexpr int kHalf = kLanes / 2;
      using Doubles = Vector<double, kHalf>;
      const Vector<double> wide = __builtin_convertvector(x, Vector<double>);
      const auto both = [](Doubles low, Doubles high) KASAM_LAMBDA {
        using Reals = Vector<Real, kHalf>;
        return join(__builtin_convertvector(low, Reals), __builtin_convertvector(high, Reals));
      };
      const auto low = locate(lanes_of<0, kHalf>(wide), grid, order, extrapolation, remainder);
      const auto high = locate(lanes_of<kHalf, kHalf>(wide), grid, order, extrapolation, remainder);
      return {both(low.cell, high.cell), both(low.offset, high.offset),
              both(low.overshoot, high.overshoot), both(low.inside, high.inside)};
    }
  }

  int order_;
  Extrapolation extrapolation_;
  bool in_double_;
  Grid<Real> grid_;
  Grid<double> precise_{};
};

}  // namespace
}  // namespace kasam::cpu
