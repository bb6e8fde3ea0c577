// Finds the cells of vectors of values on a grid.
#pragma once

#include "simd.h"

namespace kasam::cpu {
namespace {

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

inline bool share_a_range(const Problem& problem, Range channels) {
  const auto range = range_of(problem, channels.begin);
  for (int64_t channel = channels.begin + 1; problem.bounds.data && channel < channels.end;
       ++channel) {
    if (range_of(problem, channel) != range) return false;
  }
  return true;
}

// One level's grid for a run of values: of one channel, or each of a channel of its own.
class Locator {
 public:
  // `derivative` is the highest that will be evaluated.
  Locator(const Problem& problem, Range channels, const Level& level, int derivative)
      : problem_(problem),
        channels_(channels),
        order_(problem.order),
        extrapolation_(problem.extrapolation) {
    const auto [lo, hi] = range_of(problem, channels.begin);
    grid_ = make_grid<Real, Real>(lo, hi, level.cells);
    in_double_ =
        !kIsFloat || !float_can_locate(lo, hi, level.cells, order_, derivative, extrapolation_);
    if (in_double_) precise_ = make_grid<double, Real>(lo, hi, level.cells);
  }

  Real gain(int derivative) const { return basis_gain(grid_.cells_per_unit, order_, derivative); }

  // `gain` for values with channels of their own: a derivative's depends on the range.
  __attribute__((noinline)) Vec own_gains(int64_t row, int derivative) const {
    Vec gains = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      gains[lane] = basis_gain(Real(own_grid(row + lane).cells_per_unit), order_, derivative);
    }
    return gains;
  }

  // Calls body(row, position, cells from `first`) for each vector of `rows`, and then the next body
  // likewise. Locating runs a batch ahead of the loads that depend on it, so the two overlap.
  template <class... Bodies>
  KASAM_LAMBDA void for_located(const Real* x, int64_t rows, int32_t first,
                                Bodies... bodies) const {
    constexpr int kBatch = 16;
    Position<Vec> positions[kBatch];
    int32_t cells[kBatch * kLanes];
    for_blocks({0, ceil_div(rows, kLanes)}, kBatch, [&](Range batch) KASAM_LAMBDA {
      if (channels_.size() == 1) {
        locate_batch(x + batch.begin * kLanes, batch.size(), first, positions, cells);
      } else {
        locate_each(x, batch, first, positions, cells);
      }
      const auto run = [&](auto body) KASAM_LAMBDA {
        for (int64_t at = 0; at < batch.size(); ++at) {
          body((batch.begin + at) * kLanes, positions[at], cells + at * kLanes);
        }
      };
      (run(bodies), ...);
    });
  }

 private:
  static constexpr double kNearTurns = 0x1p20;

  // For values within kNearTurns of the range.
  struct NearRemainder {
    template <class V, class S>
    KASAM_LAMBDA V operator()(V distance, S width) const {
      return distance - floor_small<S>(distance / width) * width;
    }
  };

  struct AnyRemainder {
    template <class V, class S>
    V operator()(V distance, S width) const {
      const V widths = width + V{};
      for (int lane = 0; lane < kLanesOf<V>; ++lane)
        distance[lane] = std::fmod(distance[lane], widths[lane]);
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
            if (are_near(x, vectors)) return run(precise_, kExtrapolation, NearRemainder{});
          } else if constexpr (kIsFloat) {
            if (!in_double_) return run(grid_, kExtrapolation, AnyRemainder{});
          }
          run(precise_, kExtrapolation, AnyRemainder{});
        });
  }

  KASAM_LAMBDA Grid<double> own_grid(int64_t row) const {
    const auto [lo, hi] = range_of(problem_, std::min(channels_.begin + row, channels_.end - 1));
    return make_grid<double, Real>(lo, hi, int(grid_.cells));
  }

  __attribute__((noinline)) void locate_each(const Real* x, Range vectors, int32_t first,
                                             Position<Vec>* __restrict positions,
                                             int32_t* __restrict cells) const {
    using Doubles = Vector<double, 4>;
    for (int64_t at = 0; at < vectors.size() * kLanes; at += 4) {
      const int64_t row = vectors.begin * kLanes + at;
      Grid<double, Doubles> grids{};
      for (int lane = 0; lane < 4; ++lane) {
        const Grid<double> own = own_grid(row + lane);
        grids.lo[lane] = own.lo, grids.width[lane] = own.width, grids.cells = own.cells;
        grids.cells_per_unit[lane] = own.cells_per_unit;
        grids.least[lane] = own.least, grids.most[lane] = own.most;
      }
      const Position<Doubles> found = locate(__builtin_convertvector(load<Quad>(x + row), Doubles),
                                             grids, order_, extrapolation_, AnyRemainder{});
      const auto keep = [&](Vec& to, Doubles from) KASAM_LAMBDA {
        store(reinterpret_cast<Real*>(&to) + at % kLanes, __builtin_convertvector(from, Quad));
      };
      Position<Vec>& to = positions[at / kLanes];
      keep(to.offset, found.offset), keep(to.overshoot, found.overshoot),
          keep(to.inside, found.inside);
      store(cells + at, __builtin_convertvector(found.cell, Vector<int32_t, 4>) - first);
    }
  }

  KASAM_LAMBDA bool are_near(const Real* x, int64_t vectors) const {
    const Real reach = Real(kNearTurns * precise_.width - std::abs(precise_.lo));
    Vec far = {};
    for (int64_t at = 0; at < vectors; ++at) {
      const Vec value = load(x + at * kLanes);
      far = (value < -value ? -value : value) > reach ? splat<Vec>(Real(1)) : far;
    }
    return sum_lanes(far) == 0;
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

  const Problem& problem_;
  Range channels_;
  int order_;
  Extrapolation extrapolation_;
  bool in_double_;
  Grid<Real> grid_;
  Grid<double> precise_{};
};

}  // namespace
}  // namespace kasam::cpu
