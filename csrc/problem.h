// One kernel call, as plain pointers and sizes. kasam_ops/spec.py says what the tensors mean.
#pragma once

#include <cstdint>

namespace kasam {

constexpr int kMaxOrder = 5;
constexpr int kMaxLevels = 32;
constexpr int kMaxSiluDerivative = 16;
constexpr int kAxes = 3;

enum class DType : int { kFloat32, kFloat64, kBFloat16, kFloat16 };
enum class Extrapolation : int { kFade, kConstant, kLinear, kPeriodic };

// Strides count elements. `data` is null for an absent tensor. Every problem has three spatial
// axes: those that the caller lacks come first, with size 1 and stride 0.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// x, scale, y and their gradients: [samples, channels, *size].
struct Signal : View {
  int64_t sample = 0, channel = 0, axis[kAxes] = {};
};

// weight, base and bias and their gradients. The strides of axes that a tensor lacks are 0.
struct Table : View {
  int64_t input = 0, tap[kAxes] = {}, basis = 0, output = 0;
};

// [2, channels], float32 or float64.
struct Bounds : View {
  int64_t end = 0, channel = 0;
};

struct Axis {
  int64_t size = 1, output_size = 1, kernel = 1, stride = 1, dilation = 1, padding = 0;
};

struct Level {
  int32_t first_row, num_basis, cells;
};

struct Problem {
  int64_t samples = 0, groups = 1;
  int64_t inputs = 0, outputs = 0;  // of one group
  int64_t num_basis = 0;
  Axis axes[kAxes];

  int order = 0, derivative = 0;
  Extrapolation extrapolation = Extrapolation::kFade;
  int num_levels = 0;
  Level levels[kMaxLevels];
  double lo = 0, hi = 0;  // where `bounds` is absent
  Bounds bounds;

  Signal x, scale;
  Signal y;  // written by the forward kernel; the upstream gradient for the backward ones
  Table weight, base, bias;

  Signal grad_x;
  Table grad_weight, grad_base, grad_bias;
};

}  // namespace kasam
