// The kernels for a batch that is small beside K. Packing would cost more than the sums, so they
// read the weights where they lie, a whole row at a time, and locate with lanes over the features.
#pragma once

#include "direct_base.h"
#include "narrow.h"
#include "parameter_sums.h"
#include "taps.h"

namespace kasam::cpu {
namespace {

// Of x or y in one task, which keeps them in the cache.
constexpr int64_t kDirectRows = 64, kDirectColumns = 2048;

// It pays once a block of rows uses each weight often enough. The limits are measured.
inline bool packing_would_not_pay(const Problem& problem) {
  const int64_t block =
      problem.outputs <= kMostNarrowOutputs ? narrow_block_rows(problem) : most_block_rows(problem);
  const int64_t all_rows = all_inputs(problem).rows(), rows = std::min(all_rows, block);
  // The direct path sums a gradient over every row in turn, which would lose digits.
  if (all_rows > 2048 && (problem.grad_weight.data || problem.grad_base.data)) return false;
  const double busy_lanes = std::min(1.0, double(problem.groups * problem.inputs) / 4);
  const double uses =
      (problem.outputs >= 32 ? 2 : 0.75 * busy_lanes) * (problem.weight.dtype == kRealType ? 1 : 2);
  return double((rows - 12) * problem.num_levels * (problem.order + 1)) <=
         uses * double(problem.num_basis);
}

inline bool is_direct(const Problem& problem) {
  // Only the input gradient reads the weights in a backward call.
  const bool reads = problem.grad_x.data || !(problem.grad_weight.data || problem.grad_base.data);
  const bool runs_along_rows =
      (problem.weight.output == 1 || problem.outputs == 1) &&
      (!problem.base.data || problem.base.input == 1 || problem.inputs == 1);
  return packing_would_not_pay(problem) && is_pointwise(problem) && (runs_along_rows || !reads);
}

// Some rows, some groups, and some inputs of each: all of them, unless there is just one group.
class DirectTask {
 public:
  DirectTask(const Problem& problem, Range rows, Range groups, Range inputs)
      : problem_(problem),
        pixels_(all_inputs(problem)),
        own_rows_(rows),
        rows_(rows.size()),
        groups_(groups),
        inputs_(inputs),
        channels_{groups.begin * problem.inputs + inputs.begin,
                  (groups.end - 1) * problem.inputs + inputs.end},
        x_(read_rows(problem.x, channels_)),
        scale_(read_rows(problem.scale, channels_)) {}

  // `outputs` count within a group: all of them, unless there is just one group.
  void forward(Range outputs) {
    const Problem& problem = problem_;
    const Range channels{groups_.begin * problem.outputs + outputs.begin,
                         (groups_.end - 1) * problem.outputs + outputs.end};
    const Tile y = zeros(channels.size());
    if (const Table& bias = problem.bias; bias.data) {
      read(y, {bias, channels.begin * bias.output, 0, bias.output}, rows_, channels.size());
    }
    with_data(problem.weight, [&](const auto* weight) {
      for_values(problem.weight, weight, outputs, problem.derivative, scale_,
                 [=](int64_t row, int64_t, int64_t first, auto width, const auto& blend)
                     KASAM_LAMBDA { blend.add_to(&y(row, first), width); });
    });
    if (problem.base.data) {
      const Tile activated = activate(problem.derivative, scale_);
      with_data(problem.base, [&](auto* base) {
        for_bases(problem.base, base, outputs, activated, y,
                  [](const BaseProducts& products, auto... tiles)
                      KASAM_LAMBDA { products.forward(tiles...); });
      });
    }
    pixels_.write(problem.y, y, own_rows_, channels);
  }

  void backward(const Table& to_weight, const Table& to_base) {
    const Problem& problem = problem_;
    const Range outputs{0, problem.outputs};
    const Tile grad =
        read_rows(problem.y, {groups_.begin * problem.outputs, groups_.end * problem.outputs});
    if (problem.grad_x.data) input_gradient(grad);
    if (to_weight.data) {
      for_rows_of(to_weight, [=](int64_t row, int64_t, int64_t first, auto width, const auto& blend)
                                 KASAM_LAMBDA { blend.spread(&grad(row, first), width); });
    }
    if (!to_base.data) return;
    const Tile activated = activate(problem.derivative, scale_);
    for_bases(to_base, static_cast<Real*>(to_base.data), outputs, activated, grad,
              [](const BaseProducts& products, auto... tiles)
                  KASAM_LAMBDA { products.weight_gradient(tiles...); });
  }

  // Calls body as `for_values` does, with the rows of `sums` that `backward` adds to.
  template <class Body>
  void for_rows_of(const Table& sums, Body body) {
    for_values(sums, static_cast<Real*>(sums.data), {0, problem_.outputs}, problem_.derivative,
               scale_, body);
  }

 private:
  void input_gradient(Tile grad) {
    const Problem& problem = problem_;
    const Tile slopes = zeros(channels_.size());
    if (problem.base.data) {
      with_data(problem.base, [&](auto* base) {
        for_bases(problem.base, base, {0, problem.outputs}, slopes, grad,
                  [](const BaseProducts& products, auto... tiles)
                      KASAM_LAMBDA { products.input_gradient(tiles...); });
      });
      const Tile activated = activate(problem.derivative + 1, {});
      for (int64_t at = 0; at < rows_ * slopes.row; ++at) slopes.data[at] *= activated.data[at];
    }
    with_data(problem.weight, [&](const auto* weight) {
      for_values(problem.weight, weight, {0, problem.outputs}, problem.derivative + 1, {},
                 [=](int64_t row, int64_t channel, int64_t first, auto width, const auto& blend)
                     KASAM_LAMBDA { slopes(row, channel) += blend.dot(&grad(row, first), width); });
    });
    pixels_.write(problem.grad_x, slopes, own_rows_, channels_);
  }

  // Each row has a spare vector, since locating starts at any channel.
  Tile zeros(int64_t columns) {
    const int64_t stride = round_up(columns, kLanes) + kLanes;
    const Tile tile{scratch_.take<Real>(rows_ * stride), stride, 1};
    fill(tile.data, rows_ * stride);
    return tile;
  }

  Tile read_rows(const Signal& signal, Range channels) {
    if (!signal.data) return {};
    const Tile tile = zeros(channels.size());
    pixels_.read(tile, signal, own_rows_, channels);
    return tile;
  }

  Tile activate(int derivative, Tile scale) {
    const Tile out{scratch_.take<Real>(rows_ * x_.row), x_.row, 1};
    apply_silu(make_silu_derivative<Real>(derivative), x_.data, scale.data, rows_ * x_.row,
               out.data, kLanes);
    return out;
  }

  // Calls body(products, weights, the group's part of `by_input`, and of `by_output`).
  template <class T, class Body>
  KASAM_LAMBDA void for_bases(const Table& table, T* data, Range outputs, Tile by_input,
                              Tile by_output, Body body) const {
    const BaseProducts products(rows_, inputs_.size(), outputs.size());
    const Strided<T> all{data, table.input, table.output};
    for (int64_t group = 0; group < groups_.size(); ++group) {
      body(products,
           all.at(inputs_.begin, (groups_.begin + group) * problem_.outputs + outputs.begin),
           by_input.at(0, group * problem_.inputs), by_output.at(0, group * problem_.outputs));
    }
  }

  // Calls body(row, channel, the group's first output, outputs, blend of the value's rows of
  // `table`), counting within the task.
  template <class T, class Body>
  void for_values(const Table table, T* data, Range outputs, int derivative, Tile scale,
                  Body body) {
    constexpr int64_t kRun = 64;
    const Problem& problem = problem_;
    const int64_t rows = rows_, inputs = problem.inputs, group_outputs = problem.outputs;
    const int levels = problem.num_levels;
    const Taps taps(scratch_, problem, rows, kRun, derivative);
    data += (groups_.begin * group_outputs + outputs.begin) * table.output;
    int64_t first_output = 0, input = inputs_.begin;
    const auto visit = [&](Range channels, auto count, auto width) KASAM_LAMBDA {
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        T* origin = data + input * table.input + first_output * table.output;
        auto [bases, factors] = taps.of_row(channel - channels.begin);
        for (int64_t row = 0; row < rows; ++row) {
          for (int level = 0; level < levels; ++level) {
            Blend<decltype(count)::value, T> blend;
            blend.bases = bases;
            KASAM_UNROLL
            for (int tap = 0; tap < decltype(count)::value;
                 ++tap, bases += kLanes, factors += kLanes) {
              blend.rows[tap] = origin + *bases * table.basis, blend.factors[tap] = *factors;
            }
            body(row, channel, first_output, width, blend);
          }
        }
        if (++input == inputs) input = 0, first_output += group_outputs;
      }
    };
    // A run of channels passes for the rows of one feature.
    for_blocks({0, channels_.size()}, kRun, [&](Range run) KASAM_LAMBDA {
      Range channels = run + channels_.begin;
      if (share_a_range(problem, channels)) channels.end = channels.begin + 1;
      for (int64_t row = 0; row < rows; ++row) {
        taps.locate(row, channels, &x_(row, run.begin),
                    scale.data ? &scale(row, run.begin) : nullptr, run.size());
      }
      with_constant<1, kMaxOrder + 1>(problem.order + 1, [&](auto count) {
        // One output, as an activation has, is worth a build without the loops over outputs.
        outputs.size() == 1 ? visit(run, count, std::integral_constant<int64_t, 1>{})
                            : visit(run, count, outputs.size());
      });
    });
  }

  const Problem& problem_;
  Scratch scratch_;
  const Lattice pixels_;
  const Range own_rows_;
  const int64_t rows_;
  const Range groups_, inputs_, channels_;
  const Tile x_, scale_;
};

template <class Body>
KASAM_INLINE void for_direct_tasks(const Problem& problem, Range groups, Range inputs, Body body) {
  for_blocks({0, all_inputs(problem).rows()}, kDirectRows, [&](Range rows) {
    DirectTask task(problem, rows, groups, inputs);
    body(task);
  });
}

inline void direct_forward(const Problem& problem) {
  const int threads = threads_for(pass_cycles(problem) / 2);
  const Range rows{0, all_inputs(problem).rows()}, groups{0, problem.groups},
      outputs{0, problem.outputs};
  // Cuts go through the groups, then the rows, and last the outputs, which repeats the locating.
  const int64_t columns = problem.groups * std::max(problem.inputs, problem.outputs);
  const int64_t group_parts =
      std::min(problem.groups, round_up(ceil_div(columns, kDirectColumns), threads));
  const int64_t wanted = ceil_div(threads, group_parts);
  const int64_t row_parts =
      round_up(ceil_div(rows.size(), kDirectRows), rows.size() > 16 * wanted ? wanted : 1);
  const int64_t output_parts =
      group_parts < problem.groups
          ? 1
          : round_up(ceil_div(problem.outputs, kDirectColumns),
                     std::min(ceil_div(wanted, row_parts), ceil_div(problem.outputs, 64)));
  parallel_tasks(group_parts * output_parts * row_parts, threads, [&](int64_t task) {
    const int64_t rest = task / row_parts;
    DirectTask(problem, rows.part(task % row_parts, row_parts),
               groups.part(rest / output_parts, group_parts), {0, problem.inputs})
        .forward(outputs.part(rest % output_parts, output_parts, 16));
  });
}

// Sums a task's share of a 16-bit weight gradient in the cache, and then rounds it. Where most rows
// stay zero, the result is already cleared and just the others are visited.
inline void backward_and_round(const Problem& problem, Range groups, Range inputs,
                               const Table& to_base, bool mostly_zero) {
  const int64_t first = groups.begin * problem.outputs, width = groups.size() * problem.outputs;
  const int64_t bases = problem.num_basis, size = bases * width;
  const Table& to = problem.grad_weight;
  Scratch scratch;
  Real* const data = scratch.take<Real>(inputs.size() * size);
  // In the result's order, which for an activation has each group's bases together.
  Table sums = to.basis < to.output ? Table{{}, bases, {}, 1, inputs.size() * bases}
                                    : Table{{}, size, {}, width, 1};
  sums.data = data - inputs.begin * sums.input - first * sums.output;
  const auto for_touched = [&](auto body) {
    for_direct_tasks(problem, groups, inputs,
                     [&](DirectTask& task) { task.for_rows_of(sums, body); });
  };
  if (mostly_zero) {
    for_touched([](int64_t, int64_t, int64_t, auto outputs, const auto& blend) KASAM_LAMBDA {
      for (Real* row : blend.rows) fill(row, outputs);
    });
  } else {
    fill(data, inputs.size() * size);
  }
  for_direct_tasks(problem, groups, inputs,
                   [&](DirectTask& task) { task.backward(sums, to_base); });
  if (!mostly_zero) {
    for (int64_t at = 0; at < inputs.size(); ++at) {
      write({to, (inputs.begin + at) * to.input + first * to.output, to.basis, to.output},
            {data + at * sums.input, sums.basis, sums.output}, bases, width);
    }
    return;
  }
  for_touched([&](int64_t, int64_t channel, int64_t output, auto outputs, const auto& blend) {
    const int64_t origin =
        (inputs.begin + channel % problem.inputs) * to.input + (first + output) * to.output;
    with_data(to, [&](auto* result) KASAM_LAMBDA {
      for (size_t tap = 0; tap < std::size(blend.rows); ++tap) {
        convert_row<Write::kAssign>(result + origin + blend.bases[tap * kLanes] * to.basis,
                                    blend.rows[tap], outputs);
      }
    });
  });
}

inline void direct_backward(const Problem& problem) {
  constexpr int64_t kSumsInCache = 1 << 16;
  const int64_t sums = problem.grad_weight.data ? base_size(problem) * problem.num_basis : 0;
  const int threads = threads_for(pass_cycles(problem) + double(sums) / 4);
  const bool rounds = sums && problem.grad_weight.dtype != kRealType;
  const int64_t taps = all_inputs(problem).rows() * problem.num_levels * (problem.order + 1);
  const bool mostly_zero = taps * (64 + 2 * problem.outputs) < problem.num_basis * problem.outputs;
  if (!rounds || mostly_zero) clear_dense(problem.grad_weight, sums, threads);
  const Range groups{0, problem.groups}, inputs{0, problem.inputs};
  const int64_t parts = round_up(std::max(ceil_div(problem.groups * problem.inputs, kDirectColumns),
                                          rounds * sums / kSumsInCache),
                                 threads);
  const int64_t group_parts = std::min(problem.groups, parts);
  const int64_t input_parts = std::min(problem.inputs, ceil_div(parts, group_parts));
  run_backward(problem, threads, group_parts * input_parts, 1, Sums::kAllButWeight,
               [&](int64_t index, int64_t, const Table&, const Table& to_base) {
                 const Range own_groups = groups.part(index / input_parts, group_parts);
                 const Range own_inputs = inputs.part(index % input_parts, input_parts);
                 if (rounds)
                   return backward_and_round(problem, own_groups, own_inputs, to_base, mostly_zero);
                 for_direct_tasks(problem, own_groups, own_inputs, [&](DirectTask& task) {
                   task.backward(problem.grad_weight, to_base);
                 });
               });
}

}  // namespace
}  // namespace kasam::cpu
