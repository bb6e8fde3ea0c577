// The located values of a block of rows and features, in the form that the wide kernels read.
#pragma once

#include "geometry.h"
#include "locator.h"
#include "silu.h"

namespace kasam::cpu {
namespace {

// A block of a signal with each channel's rows contiguous, zero-padded to whole vectors.
class Columns {
 public:
  // The extra line keeps the channels from sharing cache sets.
  Columns(Scratch& scratch, int64_t channels, int64_t rows)
      : stride_(round_up(rows, 32) + 16),
        data_(channels ? scratch.take<Real>(channels * stride_) : nullptr) {}

  Real* operator[](int64_t channel) const { return data_ + channel * stride_; }
  Tile tile(int64_t channel = 0) const { return {data_ ? (*this)[channel] : nullptr, 1, stride_}; }

  void read(const Signal& from, const Lattice& lattice, Range rows, Range channels) const {
    if (rows.size() % kLanes) {
      for (int64_t at = 0; at < channels.size(); ++at) {
        store((*this)[at] + rows.size() / kLanes * kLanes, Vec{});
      }
    }
    lattice.read(tile(), from, rows, channels);
  }

 private:
  int64_t stride_;
  Real* data_;
};

// For each vector of rows, and within it each feature:
//   cells:  a vector for each level, counted from the level's reach
//   values: `taps` vectors for each level, and then one for the base term if there is one
struct Entries {
  int levels, taps;
  bool has_base;
  int64_t cells_stride, values_stride;  // from one vector of rows to the next
  int32_t* cells;
  Real* values;
  int derivative;
  bool differenced;  // the values go with differences of neighbouring weight rows
  SiluDerivative<Real> base_derivative;

  Entries(Scratch& scratch, const Problem& problem, int64_t features, int64_t rows, int derivative,
          bool has_base, bool differenced)
      : levels(problem.num_levels),
        taps(problem.order + !differenced),
        has_base(has_base),
        cells_stride(features * levels * kLanes),
        values_stride(features * per_feature() * kLanes),
        cells(scratch.take<int32_t>(ceil_div(rows, kLanes) * cells_stride)),
        values(scratch.take<Real>(ceil_div(rows, kLanes) * values_stride)),
        derivative(derivative),
        differenced(differenced),
        base_derivative(make_silu_derivative<Real>(has_base ? derivative : 0)) {}

  int per_feature() const { return levels * taps + has_base; }

  int32_t cell(int64_t row, int64_t unit) const {
    return cells[uint64_t(row) / kLanes * cells_stride + unit * kLanes + uint64_t(row) % kLanes];
  }

  // From the least to the greatest cell of a unit's first `rows`.
  Range cells_in_use(int64_t rows, int64_t unit) const {
    const int32_t* from = cells + unit * kLanes;
    Indices least = *from + Indices{}, most = least, lanes = {};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (auto left = int32_t(rows); left > 0; left -= kLanes, from += cells_stride) {
      const Indices found = lanes < left ? load<Indices>(from) : least;
      least = found < least ? found : least, most = found > most ? found : most;
    }
    const auto lesser = [](auto a, auto b) KASAM_LAMBDA { return a < b ? a : b; };
    return {fold_lanes(least, lesser), 1 - fold_lanes(-most, lesser)};
  }

  // Fills in the block from `x` and `scale`, whose data may be null.
  void locate(const Problem& problem, Range channels, Tile x, Tile scale, int64_t rows) const {
    for (int64_t at = 0; at < channels.size(); ++at) {
      locate_feature(problem, at, Range{0, 1} + (channels.begin + at), &x(0, at),
                     scale.data ? &scale(0, at) : nullptr, rows);
    }
  }

  // `channels` is the feature's, or one for each row.
  void locate_feature(const Problem& problem, int64_t feature, Range channels, const Real* x,
                      const Real* scale, int64_t rows) const {
    Real* out = values + feature * per_feature() * kLanes;
    for (int level = 0; level < levels; ++level, out += taps * kLanes) {
      int32_t* cells_out = cells + (feature * levels + level) * kLanes;
      with_constant<0, kMaxOrder>(problem.order, [&](auto order) KASAM_LAMBDA {
        constexpr int kOrder = decltype(order)::value;
        const auto run = differenced ? &Entries::locate_level<kOrder, std::max(0, kOrder - 1)>
                                     : &Entries::locate_level<kOrder, kOrder>;
        (this->*run)(problem, problem.levels[level], channels, x, scale, rows, cells_out, out);
      });
    }
    if (has_base) apply_silu(base_derivative, x, scale, rows, out, values_stride);
  }

 private:
  template <int Order, int Steps>
  void locate_level(const Problem& problem, const Level& level, Range channels, const Real* x,
                    const Real* scale, int64_t rows, int32_t* __restrict cells_out,
                    Real* __restrict out) const {
    const Locator locator(problem, channels, level, derivative);
    const Vec shared_gain = splat<Vec>(locator.gain(derivative));
    const bool own_gains = channels.size() > 1 && derivative > 0;
    const int32_t first = reach_of(problem, level).first;
    locator.for_located(
        x, rows, first,
        [&](int64_t row, const Position<Vec>& at, const int32_t* cells) KASAM_LAMBDA {
          const Vec gain = own_gains ? locator.own_gains(row, derivative) : shared_gain;
          Vec bases[Order + 1];
          basis_values<Real, Order, Steps>(at, derivative, problem.extrapolation,
                                           scale ? gain * load(scale + row) : gain, bases);
          store(cells_out, load<Indices>(cells));
          KASAM_UNROLL
          for (int tap = 0; tap <= Steps; ++tap) store(out + tap * kLanes, bases[tap]);
          cells_out += cells_stride, out += values_stride;
        });
  }
};

}  // namespace
}  // namespace kasam::cpu
