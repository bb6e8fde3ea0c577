// The kernels for a few outputs a group: vector lanes run over rows, and a value's weights are one
// load of a quad, or two for orders 4 and 5.
#pragma once

#include "blocking.h"
#include "parameter_sums.h"

namespace kasam::cpu {
namespace {

constexpr int64_t kNarrowChannels = 16;
constexpr int kMostNarrowOutputs = kLanes >= 8 ? 5 : 2;

inline int64_t narrow_block_rows(const Problem& problem) {
  return std::clamp<int64_t>(8 * problem.num_basis, 1024, 8192);
}

// The narrow path packs whole levels, so it needs rows enough to pay for that.
inline bool is_narrow(const Problem& problem) {
  const int64_t rows = std::min(all_inputs(problem).rows(), narrow_block_rows(problem));
  return is_pointwise(problem) && problem.outputs <= kMostNarrowOutputs &&
         problem.num_basis <= 64 + 4 * rows;
}

// One level of one feature, for a block of rows.
struct NarrowUnit {
  const Problem& problem;
  Locator locator;
  Reach reach;
  int64_t rows;
  const Real *x, *scale;
  Tile table;  // the level's reach, with each output's rows contiguous
  Tile y;      // the sums, or the upstream gradient

  template <class... Bodies>
  KASAM_LAMBDA void for_located(Bodies... bodies) const {
    locator.for_located(x, rows, reach.first, bodies...);
  }
};

template <int Order>
KASAM_INLINE Vec window_dot(const Real* table, const int32_t* cells, const Vec* bases) {
  Vec sum = {};
  KASAM_UNROLL
  for (int first = 0; first <= Order; first += 4) {
    Vec weights[4];
    load_quads(weights, [&](int lane) KASAM_LAMBDA { return table + first + cells[lane]; });
    KASAM_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (first + j <= Order) sum += weights[j] * bases[first + j];
    }
  }
  return sum;
}

template <int Order>
void narrow_forward_unit(const NarrowUnit& unit) {
  const int derivative = unit.problem.derivative;
  const Extrapolation extrapolation = unit.problem.extrapolation;
  const int64_t outputs = unit.problem.outputs;
  const Vec gain = splat<Vec>(unit.locator.gain(derivative));
  const Real* scale = unit.scale;
  const Tile table = unit.table, y = unit.y;
  unit.for_located([&](int64_t row, const Position<Vec>& at, const int32_t* cells) KASAM_LAMBDA {
    Vec bases[Order + 1];
    basis_values<Real, Order>(at, derivative, extrapolation,
                              scale ? gain * load(scale + row) : gain, bases);
    for (int64_t output = 0; output < outputs; ++output) {
      put<Write::kAdd>(y.data + output * y.column + row,
                       window_dot<Order>(table.data + output * table.column, cells, bases));
    }
  });
}

// Neighbouring rows add to different copies of a histogram, so that rows in one cell need not wait
// for each other.
constexpr int kHistogramCopies = 4;

// Each cell has quads of its own, because a load that overlaps part of a recent store stalls.
template <int Order>
class Histogram {
 public:
  Histogram(const NarrowUnit& unit, Real* data)
      : data_(data),
        outputs_(unit.problem.outputs),
        cells_(unit.reach.cells),
        copy_stride_(unit.rows >= 8 * cells_ ? outputs_ * cells_ * kCell : 0) {
    if (data) fill(data, outputs_ * cells_ * kCell + (kHistogramCopies - 1) * copy_stride_);
  }

  KASAM_LAMBDA void add(int64_t output, const int32_t* cells, const Vec* bases,
                        Vec upstream) const {
    KASAM_UNROLL
    for (int first = 0; first < kCell; first += 4) {
      Real* sums = data_ + output * cells_ * kCell + first;
      Vec terms[4];
      KASAM_UNROLL
      for (int j = 0; j < 4; ++j)
        terms[j] = first + j <= Order ? bases[first + j] * upstream : Vec{};
      for_quads(terms, [&](int lane, Quad term) KASAM_LAMBDA {
        put<Write::kAdd>(
            sums + lane % kHistogramCopies * copy_stride_ + int64_t(cells[lane]) * kCell, term);
      });
    }
  }

  // Totals the cells' sums by basis.
  void write(Tile table) const {
    for (int copy = 1; copy_stride_ && copy < kHistogramCopies; ++copy) {
      add_to(data_, data_ + copy * copy_stride_, copy_stride_);
    }
    const Real* cell = data_;
    for (int64_t output = 0; output < outputs_; ++output) {
      Real* rows = &table(0, output);
      Real open[Order + 1] = {};
      for (int64_t index = 0; index < cells_; ++index, cell += kCell) {
        rows[index] = open[0] + cell[0];
        KASAM_UNROLL
        for (int tap = 0; tap < Order; ++tap) open[tap] = open[tap + 1] + cell[tap + 1];
      }
      std::copy_n(open, Order, rows + cells_);
    }
  }

 private:
  static constexpr int kCell = Order < 4 ? 4 : 8;
  Real* const data_;
  const int64_t outputs_, cells_, copy_stride_;
};

// Adds to `grad_x`. Given room for a histogram, leaves the weight's gradient in `unit.table`.
template <int Order>
void narrow_backward_unit(const NarrowUnit& unit, Real* grad_x, Real* room) {
  const int derivative = unit.problem.derivative;
  const Extrapolation extrapolation = unit.problem.extrapolation;
  const int64_t outputs = unit.problem.outputs;
  const Vec gain = splat<Vec>(unit.locator.gain(derivative));
  const Vec slope_gain = splat<Vec>(unit.locator.gain(derivative + 1));
  const Real* scale = unit.scale;
  const Tile table = unit.table, grad = unit.y;
  const Histogram<Order> histogram(unit, room);
  unit.for_located(
      [&](int64_t row, const Position<Vec>& at, const int32_t* cells) KASAM_LAMBDA {
        if (!grad_x) return;
        Vec bases[Order + 1], sum = load(grad_x + row);
        basis_values<Real, Order>(at, derivative + 1, extrapolation, slope_gain, bases);
        for (int64_t output = 0; output < outputs; ++output) {
          sum += load(grad.data + output * grad.column + row) *
                 window_dot<Order>(table.data + output * table.column, cells, bases);
        }
        store(grad_x + row, sum);
      },
      [&](int64_t row, const Position<Vec>& at, const int32_t* cells) KASAM_LAMBDA {
        if (!room) return;
        Vec bases[Order + 1];
        basis_values<Real, Order>(at, derivative, extrapolation,
                                  scale ? gain * load(scale + row) : gain, bases);
        for (int64_t output = 0; output < outputs; ++output) {
          histogram.add(output, cells, bases, load(grad.data + output * grad.column + row));
        }
      });
  if (room) histogram.write(table);
}

// What the forward and the backward task share: the blocks of x and y, and a table of weights.
class NarrowTask {
 public:
  NarrowTask(const Problem& problem, int64_t all_rows)
      : problem_(problem),
        pixels_(all_inputs(problem)),
        block_rows_(
            round_up(ceil_div(all_rows, ceil_div(all_rows, narrow_block_rows(problem))), kLanes)),
        block_groups_(std::max<int64_t>(1, kNarrowChannels / problem.inputs)),
        // A quad may reach past the last row.
        table_rows_(problem.num_basis + 3 * kMaxOrder + 8),
        x_(scratch_, kNarrowChannels, block_rows_),
        scale_(scratch_, problem.scale.data ? kNarrowChannels : 0, block_rows_),
        y_(scratch_, block_groups_ * problem.outputs, block_rows_),
        table_{scratch_.take<Real>(table_rows_ * problem.outputs), 1, table_rows_} {}

  void forward(Range all_rows, Range all_groups) {
    const Problem& problem = problem_;
    const auto base_derivative =
        make_silu_derivative<Real>(problem.base.data ? problem.derivative : 0);
    for_blocks(all_rows, block_rows_, [&](Range rows) {
      for_blocks(all_groups, block_groups_, [&](Range groups) {
        const Range outputs = outputs_of(groups);
        Real zero = 0;
        const Table& bias = problem.bias;
        const Region start = bias.data ? Region{bias, outputs.begin * bias.output, 0, bias.output}
                                       : Region{{&zero, kRealType}, 0, 0, 0};
        read(y_.tile(), start, round_up(rows.size(), kLanes), outputs.size());
        for_features(
            rows, groups, {0, problem.inputs},
            [&](const Feature& feature) {
              for_units(feature, problem.derivative,
                        [&](auto order, const NarrowUnit& unit, const Level& level) {
                          read_table(feature, level, unit.reach);
                          narrow_forward_unit<decltype(order)::value>(unit);
                        });
              if (problem.base.data) add_base(feature, base_derivative);
            },
            [](Range) {});
        pixels_.write(problem.y, y_.tile(), rows, outputs);
      });
    });
  }

  void backward(Range all_rows, Range all_groups, Range inputs, const Table& to_weight,
                const Table& to_base) {
    const Problem& problem = problem_;
    const bool wants_x = problem.grad_x.data;
    const Columns grad_x(scratch_, wants_x ? kNarrowChannels : 0, block_rows_);
    Real* histogram =
        to_weight.data ? scratch_.take<Real>(kHistogramCopies * 8 * table_rows_ * problem.outputs)
                       : nullptr;
    const auto base_derivative =
        make_silu_derivative<Real>(problem.base.data ? problem.derivative : 0);
    const auto base_slope =
        make_silu_derivative<Real>(problem.base.data ? problem.derivative + wants_x : 0);
    for_blocks(all_rows, block_rows_, [&](Range rows) {
      const Write how = rows.begin == all_rows.begin ? Write::kAssign : Write::kAdd;
      const auto each_feature = [&](const Feature& feature) {
        Real* slopes = wants_x ? grad_x[feature.slot] : nullptr;
        if (wants_x) fill(slopes, round_up(rows.size(), kLanes));
        for_units(feature, problem.derivative + wants_x,
                  [&](auto order, const NarrowUnit& unit, const Level& level) {
                    if (wants_x) read_table(feature, level, unit.reach);
                    narrow_backward_unit<decltype(order)::value>(unit, slopes, histogram);
                    if (to_weight.data) {
                      write_window(to_weight, table_, problem, level, window_of(unit.reach),
                                   feature.offset(to_weight), problem.outputs, how);
                    }
                  });
        if (problem.base.data && (wants_x || to_base.data)) {
          differentiate_base(feature, base_derivative, base_slope, slopes, to_base, how);
        }
      };
      for_blocks(all_groups, block_groups_, [&](Range groups) {
        y_.read(problem.y, pixels_, rows, outputs_of(groups));
        for_features(rows, groups, inputs, each_feature, [&](Range channels) {
          if (wants_x) pixels_.write(problem.grad_x, grad_x.tile(), rows, channels);
        });
      });
    });
  }

 private:
  struct Feature {
    int64_t slot, channel, input, first_output, rows;
    const Real *x, *scale;
    Tile y;
    int64_t offset(const Table& table) const {
      return input * table.input + first_output * table.output;
    }
  };

  Range outputs_of(Range groups) const {
    return {groups.begin * problem_.outputs, groups.end * problem_.outputs};
  }

  static Range window_of(const Reach& reach) { return {reach.first, reach.first + reach.rows}; }

  // Loads x a few channels at a time; `inputs` is all of them unless there is just one group.
  template <class Each, class After>
  void for_features(Range rows, Range groups, Range inputs, Each each, After after) const {
    const int64_t count = problem_.inputs;
    int64_t group = groups.begin, input = inputs.begin;
    for_blocks({group * count + input, (groups.end - 1) * count + inputs.end}, kNarrowChannels,
               [&](Range channels) {
                 x_.read(problem_.x, pixels_, rows, channels);
                 if (problem_.scale.data) scale_.read(problem_.scale, pixels_, rows, channels);
                 for (int64_t slot = 0; slot < channels.size(); ++slot) {
                   each(Feature{slot, channels.begin + slot, input, group * problem_.outputs,
                                rows.size(), x_[slot], problem_.scale.data ? scale_[slot] : nullptr,
                                y_.tile((group - groups.begin) * problem_.outputs)});
                   if (++input == count) input = 0, ++group;
                 }
                 after(channels);
               });
  }

  template <class Body>
  void for_units(const Feature& feature, int derivative, Body body) const {
    for (int index = 0; index < problem_.num_levels; ++index) {
      const Level& level = problem_.levels[index];
      const NarrowUnit unit{problem_,
                            Locator(problem_, Range{0, 1} + feature.channel, level, derivative),
                            reach_of(problem_, level),
                            feature.rows,
                            feature.x,
                            feature.scale,
                            table_,
                            feature.y};
      with_constant<0, kMaxOrder>(problem_.order, [&](auto order) { body(order, unit, level); });
    }
  }

  __attribute__((noinline)) void read_table(const Feature& feature, const Level& level,
                                            const Reach& reach) const {
    read_window(table_, problem_, level, window_of(reach), feature.offset(problem_.weight),
                problem_.outputs);
  }

  void read_base(const Feature& feature, Real* weights) const {
    const Table& base = problem_.base;
    read({weights, 0, 1}, {base, feature.offset(base), 0, base.output}, 1, problem_.outputs);
  }

  void add_base(const Feature feature, const SiluDerivative<Real> derivative) const {
    const int64_t outputs = problem_.outputs;
    Real weights[kMostNarrowOutputs];
    read_base(feature, weights);
    for (int64_t row = 0; row < feature.rows; row += kLanes) {
      const Vec x = load(feature.x + row);
      Vec term = silu(derivative, x, mirrored_sigmoid(x));
      if (feature.scale) term *= load(feature.scale + row);
      for (int64_t output = 0; output < outputs; ++output) {
        put<Write::kAdd>(&feature.y(row, output), weights[output] * term);
      }
    }
  }

  void differentiate_base(const Feature feature, const SiluDerivative<Real> derivative,
                          const SiluDerivative<Real> slope, Real* grad_x, const Table& to_base,
                          Write how) const {
    const int64_t outputs = problem_.outputs;
    Real weights[kMostNarrowOutputs], totals[kMostNarrowOutputs];
    Vec sums[kMostNarrowOutputs] = {};
    read_base(feature, weights);
    for (int64_t row = 0; row < feature.rows; row += kLanes) {
      const Vec x = load(feature.x + row);
      const Sigmoid sigmoid = mirrored_sigmoid(x);
      Vec term = silu(derivative, x, sigmoid), pull = {};
      if (feature.scale) term *= load(feature.scale + row);
      for (int64_t output = 0; output < outputs; ++output) {
        const Vec upstream = load(&feature.y(row, output));
        sums[output] += term * upstream;
        pull += weights[output] * upstream;
      }
      if (grad_x) put<Write::kAdd>(grad_x + row, pull * silu(slope, x, sigmoid));
    }
    if (!to_base.data) return;
    for (int64_t output = 0; output < outputs; ++output) totals[output] = sum_lanes(sums[output]);
    write({to_base, feature.offset(to_base), 0, to_base.output}, {totals, 0, 1}, 1, outputs, how);
  }

  const Problem& problem_;
  Scratch scratch_;
  const Lattice pixels_;
  const int64_t block_rows_, block_groups_, table_rows_;
  const Columns x_, scale_, y_;
  const Tile table_;
};

inline void narrow_forward(const Problem& problem) {
  const int threads = threads_for(pass_cycles(problem));
  const Range rows{0, all_inputs(problem).rows()}, groups{0, problem.groups};
  const int64_t blocks = ceil_div(rows.size(), narrow_block_rows(problem));
  const int64_t group_parts =
      blocks >= 2 * threads ? 1 : std::min<int64_t>(threads, problem.groups);
  const int64_t row_parts = std::min(rows.size(), round_up(blocks, ceil_div(threads, group_parts)));
  parallel_tasks(row_parts * group_parts, threads, [&](int64_t task) {
    const Range own = rows.part(task / group_parts, row_parts);
    NarrowTask(problem, own.size()).forward(own, groups.part(task % group_parts, group_parts));
  });
}

inline void narrow_backward(const Problem& problem) {
  const int threads = threads_for(2 * pass_cycles(problem));
  const Range rows{0, all_inputs(problem).rows()}, groups{0, problem.groups},
      inputs{0, problem.inputs};
  // Whole rows stream best, so cut through them where there are enough.
  const int64_t blocks = ceil_div(rows.size(), narrow_block_rows(problem));
  int64_t row_parts = blocks >= 8 * threads ? 4 * threads : blocks >= threads ? threads : 1;
  if (problem.groups * problem.inputs < threads) row_parts = std::max<int64_t>(row_parts, threads);
  row_parts = std::min({row_parts, rows.size(), most_row_parts(problem)});
  const int64_t group_parts = std::min(problem.groups, ceil_div(threads, row_parts));
  const int64_t input_parts = std::min(problem.inputs, ceil_div(threads, row_parts * group_parts));
  run_backward(problem, threads, group_parts * input_parts, row_parts, Sums::kUninitialised,
               [&](int64_t task, int64_t part, const Table& to_weight, const Table& to_base) {
                 const Range own = rows.part(part, row_parts);
                 NarrowTask(problem, own.size())
                     .backward(own, groups.part(task / input_parts, group_parts),
                               inputs.part(task % input_parts, input_parts), to_weight, to_base);
               });
}

}  // namespace
}  // namespace kasam::cpu
