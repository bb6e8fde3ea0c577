// Kernels that read each value's weights straight from global memory. They take any problem, in
// one launch and with no scratch, and serve those that are too small or too thin for the others.
#pragma once

#include "launch.cuh"
#include "relayout.cuh"
#include "spline.cuh"

namespace kasam::cuda {

constexpr int kGatherOutputs = 4;  // for each thread

// An item is a row and a column. `slices` threads share its sum.
struct GatherPlan {
  int64_t items;
  Divisor fastest, columns_per_group;
  bool along_rows;
  int slices;

  KASAM_DEVICE void split(int64_t item, int64_t& row, int64_t& group, int64_t& column) const {
    const int64_t fast = fastest.peel(item);
    row = along_rows ? fast : item;
    group = along_rows ? item : fast;
    column = columns_per_group.peel(group);
  }
};

inline GatherPlan plan_gather(int64_t rows, int64_t groups, int64_t columns, bool along_rows) {
  return {rows * groups * columns, along_rows ? rows : groups * columns, columns, along_rows, 1};
}

// A column is kGatherOutputs outputs, and the slices share the edges.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gather_forward(const __grid_constant__ Task<T> task, const __grid_constant__ GatherPlan plan) {
  const int items = kThreads / plan.slices, slice = threadIdx.x / items;
  const int64_t item = int64_t(blockIdx.x) * items + threadIdx.x % items;
  int64_t row_index, group, column;
  plan.split(item, row_index, group, column);
  const Point row = unravel(row_index, task.output_size, task.spatial);
  const int64_t first = group * task.outputs + column * kGatherOutputs;
  const int count = int(least<int64_t>(kGatherOutputs, task.outputs - column * kGatherOutputs));

  T sums[kGatherOutputs] = {};
  const auto add = [&](const Table& table, int64_t offset, T factor) {
    with_elements<T>(table, [&](const auto* data) {
      KASAM_UNROLL
      for (int j = 0; j < kGatherOutputs; ++j) {
        if (j < count) sums[j] += factor * T(data[offset + j * table.output]);
      }
    });
  };
  for (int64_t index = slice; item < plan.items && index < task.edges; index += plan.slices) {
    const Point edge = unravel(index, task.kernel, task.spatial);
    const int64_t channel = group * task.inputs + edge.outer;
    const Input<T> input = read_input(task, row, edge, channel);
    if (!input.present) continue;
    const int64_t offset = offset_of(task.weight, edge, first, task.spatial);
    for (int level = 0; level < task.num_levels; ++level) {
      const Located<T> place = locate_value(task, level, channel, input.x);
      Window<T> window = bases<0>(task, place, input.scale);
      KASAM_ROLLED
      for (int j = 0; j <= task.order; ++j) {
        const T factor = window.pop();
        const int basis = weight_row(task, task.levels[level], place.cell + j);
        if (basis >= 0) add(task.weight, offset + basis * task.weight.basis, factor);
      }
    }
    if (task.base.data) {
      add(task.base, offset_of(task.base, edge, first, task.spatial),
          input.scale * silu<0>(task, input.x));
    }
  }

  KASAM_UNROLL
  for (int j = 0; j < kGatherOutputs; ++j) {
    if (j >= task.outputs) break;
    T sum = team_sum(sums[j], slice, plan.slices, items);
    if (slice > 0 || item >= plan.items || j >= count) continue;
    if (task.bias.data) sum += load<T>(task.bias, (first + j) * task.bias.output);
    store(task.y, offset_of(task.y, row, first + j, task.spatial), sum);
  }
}

// An item is a value of x, and the slices share the outputs.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gather_input_gradient(const __grid_constant__ Task<T> task,
                          const __grid_constant__ GatherPlan plan) {
  const int slice = threadIdx.x % plan.slices;
  const int64_t item = int64_t(blockIdx.x) * (kThreads / plan.slices) + threadIdx.x / plan.slices;
  int64_t pixel_index, group, input;
  plan.split(item, pixel_index, group, input);
  const Point pixel = unravel(pixel_index, task.size, task.spatial);
  const int64_t channel = group * task.inputs + input, first = group * task.outputs;

  T sum = 0;
  if (item < plan.items) {
    const T x = load<T>(task.x, offset_of(task.x, pixel, channel, task.spatial));
    for (int level = 0; level < task.num_levels; ++level) {
      const Located<T> place = locate_value(task, level, channel, x);
      const Window<T> window = bases<1>(task, place, T(1));
      const bool with_base = task.base.data && level == 0;
      const T activation = with_base ? silu<1>(task, x) : 0;
      int rows[kMaxWindow];
      KASAM_UNROLL
      for (int j = 0; j < kMaxWindow; ++j) {
        rows[j] = j <= task.order ? weight_row(task, task.levels[level], place.cell + j) : -1;
      }
      for (int64_t tap = 0; tap < task.taps; ++tap) {
        const Point edge = unravel(input * task.taps + tap, task.kernel, task.spatial);
        Point row;
        if (!find_row(task, pixel, edge, row)) continue;
        KASAM_ROLLED
        for (int64_t output = first + slice; output < first + task.outputs; output += plan.slices) {
          T slope = 0;
          with_elements<T>(task.weight, [&](const auto* data) {
            data += offset_of(task.weight, edge, output, task.spatial);
            KASAM_UNROLL
            for (int j = 0; j < kMaxWindow; ++j) {
              if (rows[j] >= 0) slope += window.value[j] * T(data[rows[j] * task.weight.basis]);
            }
          });
          if (with_base) {
            slope +=
                activation * load<T>(task.base, offset_of(task.base, edge, output, task.spatial));
          }
          sum += slope * load<T>(task.y, offset_of(task.y, row, output, task.spatial));
        }
      }
    }
  }
  sum = team_sum(sum, slice, plan.slices, 1);
  if (slice == 0 && item < plan.items) {
    store(task.grad_x, offset_of(task.grad_x, pixel, channel, task.spatial), sum);
  }
}

template <class T>
Shape gather_shape(const GatherPlan& plan) {
  return {ceil_div(plan.items, kThreads / plan.slices), kThreads, kThreads * sizeof(T)};
}

template <class T>
void run_gather_forward(const Queue& queue, const Task<T>& task) {
  GatherPlan plan = plan_gather(task.rows, task.groups, ceil_div(task.outputs, kGatherOutputs),
                                runs_along_rows(task.x, task.size, task.channels()));
  const int64_t idle = int64_t{queue.processors} * kThreadsPerProcessor / plan.items;
  plan.slices = int(ceil_pow2(within(std::min(idle, task.edges / 2), 1, kThreads)));
  launch(queue, gather_forward<T>, gather_shape<T>(plan), task, plan);
}

template <class T>
void run_gather_input_gradient(const Queue& queue, const Task<T>& task) {
  GatherPlan plan = plan_gather(task.pixels, task.groups, task.inputs,
                                runs_along_rows(task.x, task.size, task.channels()));
  // Every slice finds the bases anew, so each gets a few outputs.
  plan.slices = int(ceil_pow2(within(task.outputs / 4, 1, kWarp)));
  launch(queue, gather_input_gradient<T>, gather_shape<T>(plan), task, plan);
}

}  // namespace kasam::cuda
