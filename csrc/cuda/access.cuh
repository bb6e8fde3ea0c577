// Finding, reading and writing the elements of tensors of any strides and dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "task.h"

namespace kasam::cuda {

extern __shared__ uint4 shared_memory[];

template <class Element>
KASAM_DEVICE Element* shared_as() {
  return reinterpret_cast<Element*>(shared_memory);
}

// Calls `use` with the view's data as its own type. Loads that share one call overlap in flight.
template <class T, class Use>
KASAM_DEVICE void with_elements(const View& view, Use use) {
  if constexpr (sizeof(T) == 8) {
    use(static_cast<double*>(view.data));
  } else if (view.dtype == DType::kFloat32) {
    use(static_cast<float*>(view.data));
  } else if (view.dtype == DType::kBFloat16) {
    use(static_cast<__nv_bfloat16*>(view.data));
  } else {
    use(static_cast<__half*>(view.data));
  }
}

template <class T>
KASAM_DEVICE T load(const View& view, int64_t offset) {
  T value;
  with_elements<T>(view, [&](const auto* data) { value = T(data[offset]); });
  return value;
}

template <class T>
KASAM_DEVICE void store(const View& view, int64_t offset, T value) {
  with_elements<T>(view, [&](auto* data) { data[offset] = value; });
}

// Returns the remainder and leaves the quotient in `index`.
KASAM_DEVICE unsigned peel(unsigned& index, unsigned extent) {
  const unsigned remainder = index % extent;
  index /= extent;
  return remainder;
}

// A sample and a position in it, or an input channel and a kernel tap.
struct Point {
  int64_t outer, at[kAxes];
};

KASAM_DEVICE Point unravel(int64_t index, const Divisor* extents, bool spatial) {
  Point point = {};
  if (spatial) {
    KASAM_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (extents[axis].value > 1) point.at[axis] = extents[axis].peel(index);
    }
  }
  point.outer = index;
  return point;
}

KASAM_DEVICE int64_t along_axes(const Point& point, const int64_t* strides, bool spatial) {
  if (!spatial) return 0;
  return point.at[0] * strides[0] + point.at[1] * strides[1] + point.at[2] * strides[2];
}

KASAM_DEVICE int64_t offset_of(const Signal& signal, const Point& point, int64_t channel,
                               bool spatial) {
  return point.outer * signal.sample + channel * signal.channel +
         along_axes(point, signal.axis, spatial);
}

KASAM_DEVICE int64_t offset_of(const Table& table, const Point& edge, int64_t output,
                               bool spatial) {
  return edge.outer * table.input + output * table.output + along_axes(edge, table.tap, spatial);
}

// The pixel that a row reads through an edge; false for padding.
KASAM_DEVICE bool find_pixel(const Problem& problem, const Point& row, const Point& edge,
                             bool spatial, Point& pixel) {
  pixel = row;
  bool inside = true;
  if (spatial) {
    KASAM_UNROLL
    for (int index = 0; index < kAxes; ++index) {
      const Axis& axis = problem.axes[index];
      pixel.at[index] = row.at[index] * axis.stride + edge.at[index] * axis.dilation - axis.padding;
      inside &= uint64_t(pixel.at[index]) < uint64_t(axis.size);
    }
  }
  return inside;
}

// The row that reads a pixel through an edge; false if there is none.
template <class T>
KASAM_DEVICE bool find_row(const Task<T>& task, const Point& pixel, const Point& edge, Point& row) {
  row = pixel;
  if (!task.spatial) return true;
  KASAM_UNROLL
  for (int index = 0; index < kAxes; ++index) {
    const Axis& axis = task.axes[index];
    row.at[index] = pixel.at[index] + axis.padding - edge.at[index] * axis.dilation;
    if (row.at[index] < 0) return false;
    if (axis.stride > 1 && task.stride[index].peel(row.at[index]) != 0) return false;
    if (row.at[index] >= axis.output_size) return false;
  }
  return true;
}

template <class T>
struct Input {
  T x = 0, scale = 0;
  bool present = false;  // false for padding
};

template <class T>
KASAM_DEVICE Input<T> read_input(const Task<T>& task, const Point& row, const Point& edge,
                                 int64_t channel) {
  Input<T> input;
  Point pixel;
  if (find_pixel(task, row, edge, task.spatial, pixel)) {
    input = {load<T>(task.x, offset_of(task.x, pixel, channel, task.spatial)), 1, true};
    if (task.scale.data) {
      input.scale = load<T>(task.scale, offset_of(task.scale, pixel, channel, task.spatial));
    }
  }
  return input;
}

// The weight's row for basis `index` of a level, which may be past either end; -1 if there is none.
KASAM_DEVICE int weight_row(const Problem& problem, const Level& level, int index) {
  if (problem.extrapolation == Extrapolation::kPeriodic) {
    KASAM_ROLLED
    while (index >= level.num_basis) index -= level.num_basis;
  }
  return unsigned(index) < unsigned(level.num_basis) ? level.first_row + index : -1;
}

// Adds up `value`, in a fixed order, over `members` threads that lie `spacing` apart. The one with
// `member` 0 gets the sum. The whole block must call it.
template <class T>
KASAM_DEVICE T team_sum(T value, int member, int members, int spacing) {
  T* values = shared_as<T>();
  KASAM_ROLLED
  for (int half = members / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) values[threadIdx.x] = value;
    __syncthreads();
    if (member < half) value += values[threadIdx.x + half * spacing];
  }
  if (members > 1) __syncthreads();
  return value;
}

}  // namespace kasam::cuda
