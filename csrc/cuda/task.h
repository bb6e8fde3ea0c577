// A Problem with everything that the kernels would otherwise derive in every thread.
//
// The kernels see each problem as a matrix product. A row is one output position of one sample,
// and an edge is one kernel tap of one of a group's input channels.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "basis.h"
#include "problem.h"

#define KASAM_DEVICE __device__ __forceinline__
#define KASAM_ROLLED _Pragma("unroll 1")

namespace kasam::cuda {

constexpr int kWarp = 32;
constexpr int kMaxWindow = kMaxOrder + 1;  // bases that can be non-zero at one value

template <class N>
KASAM_INLINE N least(N a, N b) {
  return a < b ? a : b;
}

KASAM_INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

KASAM_INLINE int ceil_log2(int64_t value) {
  int bits = 0;
  while ((int64_t{1} << bits) < value) ++bits;
  return bits;
}

// Divides by multiplying: a GPU has no 64-bit division.
struct Divisor {
  int64_t value = 1;
  uint64_t reciprocal = 1;
  int shift = 0;

  Divisor() = default;
  Divisor(int64_t divisor) : value(divisor), shift(ceil_log2(divisor)) {
    const __uint128_t excess = (uint64_t{1} << shift) - divisor;
    reciprocal = uint64_t((excess << 64) / uint64_t(divisor)) + 1;
  }

  // Returns the remainder and leaves the quotient in `index`, which is not negative.
  KASAM_DEVICE int64_t peel(int64_t& index) const {
    const int64_t whole = index;
    index = int64_t((__umul64hi(whole, reciprocal) + whole) >> shift);
    return whole - index * value;
  }
};

struct LevelScale {
  double cells_per_unit;
  float cells_per_unit_in_float;
  bool float_locates;
};

// T is the type of the bases and the sums.
template <class T>
struct Task : Problem {
  bool spatial = false;  // false when every axis has one position, which skips the index arithmetic
  int64_t rows = 1;      // samples times output positions
  int64_t pixels = 1;    // samples times input positions
  int64_t taps = 1;      // of the convolution's kernel
  int64_t edges = 0;     // of one group
  Divisor size[kAxes], output_size[kAxes], kernel[kAxes], stride[kAxes];

  Grid<float> range_in_float;
  Grid<double> range;
  LevelScale scales[kMaxLevels];
  // For `derivative`, and for the next one, which the input gradient takes.
  T unit_gain[2];
  SiluDerivative<T> silu[2];

  explicit Task(const Problem& problem) : Problem(problem), rows(samples), pixels(samples) {
    for (int index = 0; index < kAxes; ++index) {
      const Axis& axis = axes[index];
      if (axis.size == 1 && axis.output_size == 1 && axis.kernel == 1 && !axis.padding) continue;
      spatial = true;
      rows *= axis.output_size;
      pixels *= axis.size;
      taps *= axis.kernel;
      size[index] = axis.size;
      output_size[index] = axis.output_size;
      kernel[index] = axis.kernel;
      stride[index] = axis.stride;
    }
    edges = inputs * taps;
    // Offsets and rows take 64 bits, but registers are too scarce to count edges in them too.
    if (groups * edges > INT32_MAX) {
      throw std::invalid_argument("the CUDA kernels take fewer than 2^31 channels times taps");
    }

    range_in_float = make_grid<float, T>(lo, hi, 1);
    range = make_grid<double, T>(lo, hi, 1);
    const int highest = derivative + (grad_x.data != nullptr);
    for (int level = 0; level < num_levels; ++level) {
      const int cells = levels[level].cells;
      scales[level] = {make_grid<double, T>(lo, hi, cells).cells_per_unit,
                       make_grid<float, T>(lo, hi, cells).cells_per_unit,
                       sizeof(T) == 4 && !bounds.data &&
                           float_can_locate(lo, hi, cells, order, highest, extrapolation)};
    }
    for (int next = 0; next < 2; ++next) {
      unit_gain[next] = basis_gain(T(1), order, derivative + next);
      silu[next] = make_silu_derivative<T>(derivative + next);
    }
  }

  __host__ __device__ int64_t channels() const { return groups * inputs; }
  __host__ __device__ int64_t output_channels() const { return groups * outputs; }

  // A table in shared memory has a margin on both sides of each level, so that any cell's window
  // is consecutive rows: zeros, or a periodic spline's first rows again. The base weight is last.
  __host__ __device__ int margin() const { return order + 1; }
  __host__ __device__ int staged_origin(int level) const {
    return levels[level].first_row + (2 * level + 1) * margin();
  }
  __host__ __device__ int staged_base_row() const {
    return int(num_basis) + 2 * num_levels * margin();
  }
  __host__ __device__ int staged_rows() const { return staged_base_row() + 1; }
};

}  // namespace kasam::cuda
