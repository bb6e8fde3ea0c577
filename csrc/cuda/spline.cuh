// One value's cell, bases and SiLU, for any order and grid.
//
// With `Plain` the caller promises the commonest case, which then has no branches: see `is_plain`.
#pragma once

#include "access.cuh"

namespace kasam::cuda {

constexpr int kPlainOrder = 3;

template <class T>
bool is_plain(const Task<T>& task) {
  for (int level = 0; level < task.num_levels; ++level) {
    if (!task.scales[level].float_locates) return false;
  }
  return task.order == kPlainOrder && task.derivative == 0 && !task.scale.data && !task.spatial;
}

template <class T>
struct Located {
  Position<T> at;
  T cells_per_unit;
  int cell;
};

KASAM_DEVICE double range_end(const Bounds& bounds, int64_t channel, int end) {
  const int64_t offset = channel * bounds.channel + end * bounds.end;
  return bounds.dtype == DType::kFloat64 ? static_cast<const double*>(bounds.data)[offset]
                                         : static_cast<const float*>(bounds.data)[offset];
}

struct Remainder {
  __host__ __device__ double operator()(double distance, double width) const {
    return fmod(distance, width);
  }
};

template <class T, class S>
KASAM_DEVICE Located<T> locate_on(const Grid<S>& grid, S x, int order, Extrapolation mode) {
  const Position<S> at = locate(x, grid, order, mode, Remainder{});
  return {
      {T(0), T(at.offset), T(at.overshoot), T(at.inside)}, T(grid.cells_per_unit), int(at.cell)};
}

template <bool Plain = false, class T>
KASAM_DEVICE Located<T> locate_value(const Task<T>& task, int level, int64_t channel, T x,
                                     Extrapolation mode) {
  const int cells = task.levels[level].cells;
  if constexpr (sizeof(T) == 4) {
    if (Plain || task.scales[level].float_locates) {
      Grid<float> grid = task.range_in_float;
      grid.cells = float(cells);
      grid.cells_per_unit = task.scales[level].cells_per_unit_in_float;
      __builtin_assume(mode != Extrapolation::kPeriodic);
      return locate_on<T>(grid, x, Plain ? kPlainOrder : task.order, mode);
    }
  }
  Grid<double> grid = task.range;
  grid.cells = cells;
  grid.cells_per_unit = task.scales[level].cells_per_unit;
  if (task.bounds.data) {
    grid = make_grid<double, T>(range_end(task.bounds, channel, 0),
                                range_end(task.bounds, channel, 1), cells);
  }
  return locate_on<T>(grid, double(x), task.order, mode);
}

template <class T>
KASAM_DEVICE Located<T> locate_value(const Task<T>& task, int level, int64_t channel, T x) {
  return locate_value<false>(task, level, channel, x, task.extrapolation);
}

// Bases cell, ..., cell + order, and zeros after them.
template <class T>
struct Window {
  T value[kMaxWindow] = {};

  // Lets a rolled loop walk the window: an index known only at run time would spill it.
  KASAM_DEVICE T pop() {
    const T first = value[0];
    KASAM_UNROLL
    for (int j = 1; j < kMaxWindow; ++j) value[j - 1] = value[j];
    value[kMaxWindow - 1] = 0;
    return first;
  }
};

// `Next` is 0 for the task's derivative and 1 for the one after it.
template <int Next, bool Plain = false, class T>
KASAM_DEVICE Window<T> bases(const Task<T>& task, const Located<T>& place, T scale,
                             Extrapolation mode) {
  const int order = Plain ? kPlainOrder : task.order;
  const int derivative = (Plain ? 0 : task.derivative) + Next;
  T gain = scale * task.unit_gain[Next];
  if constexpr (Plain) {
    if (Next) gain *= place.cells_per_unit;
  } else {
    KASAM_ROLLED
    for (int step = least(derivative, order); step > 0; --step) gain *= place.cells_per_unit;
  }
  Window<T> window;
  T* values = window.value;
  switch (order) {
    case 0:
      basis_values<T, 0>(place.at, derivative, mode, gain, values);
      break;
    case 1:
      basis_values<T, 1>(place.at, derivative, mode, gain, values);
      break;
    case 2:
      basis_values<T, 2>(place.at, derivative, mode, gain, values);
      break;
    case 3:
      basis_values<T, 3>(place.at, derivative, mode, gain, values);
      break;
    case 4:
      basis_values<T, 4>(place.at, derivative, mode, gain, values);
      break;
    default:
      basis_values<T, 5>(place.at, derivative, mode, gain, values);
  }
  return window;
}

template <int Next, class T>
KASAM_DEVICE Window<T> bases(const Task<T>& task, const Located<T>& place, T scale) {
  // The input gradient has no registers to spare for this shortcut.
  if (!Next && task.order == kPlainOrder && task.derivative == 0) {
    return bases<Next, true>(task, place, scale, task.extrapolation);
  }
  return bases<Next, false>(task, place, scale, task.extrapolation);
}

template <int Next, bool Plain = false, class T>
KASAM_DEVICE T silu(const Task<T>& task, T x) {
  // exp underflows even float64 here.
  const T mirrored = fmax(-fabs(x), T(-750));
  T sigmoid;
  if constexpr (sizeof(T) == 4) {
    // The quick forms lose accuracy only as the result vanishes.
    const float growth = __expf(mirrored);
    sigmoid = __fdividef(growth, 1 + growth);
  } else {
    const double growth = exp(mirrored);
    sigmoid = growth / (1 + growth);
  }
  if (Plain) __builtin_assume(task.silu[Next].order == Next);
  return silu_value(task.silu[Next], x, mirrored, sigmoid);
}

}  // namespace kasam::cuda
