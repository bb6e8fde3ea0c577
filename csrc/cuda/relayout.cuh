// Copies x or the upstream gradient into the layout that a kernel's warps read in whole lines.
#pragma once

#include "access.cuh"
#include "launch.cuh"

namespace kasam::cuda {

struct Relayout {
  Signal from;
  View to;
  Divisor extents[kAxes];
  bool spatial;
  int64_t rows, columns, column_tiles;
  int64_t group_size;
  Divisor padded_group_size;  // the copy has zeros after each group's channels
  bool reads_along_rows, writes_along_rows;
};

template <class T>
__global__ void __launch_bounds__(kThreads) relayout(const __grid_constant__ Relayout plan) {
  constexpr int kPitch = kWarp + 1;
  T* tile = shared_as<T>();
  const int64_t first_row = int64_t(blockIdx.x / unsigned(plan.column_tiles)) * kWarp;
  const int64_t first_column = int64_t(blockIdx.x % unsigned(plan.column_tiles)) * kWarp;
  const auto for_each_element = [&](bool along_rows, auto visit) {
    KASAM_ROLLED
    for (int slow = threadIdx.x / kWarp, fast = threadIdx.x % kWarp; slow < kWarp;
         slow += kThreads / kWarp) {
      const int down = along_rows ? fast : slow, across = along_rows ? slow : fast;
      const int64_t row = first_row + down, column = first_column + across;
      if (row < plan.rows && column < plan.columns)
        visit(row, column, tile[down * kPitch + across]);
    }
  };
  for_each_element(plan.reads_along_rows, [&](int64_t row, int64_t group, T& value) {
    const int64_t member = plan.padded_group_size.peel(group);
    const int64_t offset = offset_of(plan.from, unravel(row, plan.extents, plan.spatial),
                                     group * plan.group_size + member, plan.spatial);
    value = member < plan.group_size ? load<T>(plan.from, offset) : 0;
  });
  __syncthreads();
  for_each_element(plan.writes_along_rows, [&](int64_t row, int64_t column, T value) {
    store(plan.to, plan.writes_along_rows ? column * plan.rows + row : row * plan.columns + column,
          value);
  });
}

// The stride from one row to the next, for a tensor with these extents.
inline int64_t row_stride(const Signal& signal, const Divisor* extents) {
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (extents[axis].value > 1) return signal.axis[axis];
  }
  return signal.sample;
}

inline bool runs_along_rows(const Signal& signal, const Divisor* extents, int64_t channels) {
  return channels == 1 || row_stride(signal, extents) < signal.channel;
}

// Whether row r starts at r times the `row_stride`.
inline bool has_even_rows(const Signal& signal, const Divisor* extents, int64_t samples) {
  int64_t expected = row_stride(signal, extents);
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (extents[axis].value > 1 && signal.axis[axis] != expected) return false;
    expected *= extents[axis].value;
  }
  return samples == 1 || signal.sample == expected;
}

// Queues the copy, and returns it.
template <class T>
Signal copy_signal(const Queue& queue, Relayout plan) {
  plan.column_tiles = ceil_div(plan.columns, kWarp);
  plan.reads_along_rows = runs_along_rows(plan.from, plan.extents, plan.columns);
  const Shape shape = {ceil_div(plan.rows, kWarp) * plan.column_tiles, kThreads,
                       kWarp * (kWarp + 1) * sizeof(T)};
  launch(queue, relayout<T>, shape, plan);

  Signal copy = {plan.to};
  copy.channel = plan.writes_along_rows ? plan.rows : 1;
  copy.sample = plan.writes_along_rows ? 1 : plan.columns;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    copy.axis[axis] = copy.sample;
    copy.sample *= plan.extents[axis].value;
  }
  return copy;
}

// Gives neighbouring rows neighbouring values of x, unless it is too small to repay a launch.
template <class T>
void put_channels_first(const Queue& queue, Task<T>& task) {
  const int64_t channels = task.channels(), elements = task.pixels * channels;
  if (elements < queue.processors * int64_t{4096} || runs_along_rows(task.x, task.size, channels)) {
    return;
  }
  const View to = {queue.allocate(elements * element_size(task.x.dtype)), task.x.dtype};
  Relayout plan = {task.x, to, {}, task.spatial, task.pixels, channels, 0, channels, channels};
  std::copy_n(task.size, kAxes, plan.extents);
  plan.writes_along_rows = true;
  task.x = copy_signal<T>(queue, plan);
}

// The upstream gradient as a matrix with `group_pitch` columns for each group.
template <class T>
Signal pack_gradient(const Queue& queue, const Task<T>& task, View to, int64_t group_pitch) {
  Relayout plan = {
      task.y, to,           {},         task.spatial, task.rows, task.groups * group_pitch,
      0,      task.outputs, group_pitch};
  std::copy_n(task.output_size, kAxes, plan.extents);
  return copy_signal<T>(queue, plan);
}

}  // namespace kasam::cuda
