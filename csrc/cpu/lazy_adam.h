// Adam's update on the rows that a sparse gradient holds, in place and in one pass.
#pragma once

#include "matrix.h"

namespace kasam::cpu {
namespace {

template <bool Amsgrad, class T>
void adam_on_rows(const AdamStep& step, Range rows, const T* gradient) {
  const auto sign = Real(step.maximize ? -1 : 1), eps = Real(step.eps);
  const auto penalty = Real(step.decoupled ? 0 : step.weight_decay);
  const auto shrink = Real(step.decoupled ? 1 - step.lr * step.weight_decay : 1);
  const auto rate1 = Real(1 - step.beta1), beta2 = Real(step.beta2), rate2 = Real(1 - step.beta2);
  const auto step_size = Real(step.lr / (1 - std::pow(step.beta1, step.count)));
  const auto correction = Real(1 / std::sqrt(1 - std::pow(step.beta2, step.count)));
  const int64_t width = step.width;
  const auto update = [&](const T* __restrict grad, T* __restrict parameter, T* __restrict mean,
                          T* __restrict square, T* __restrict peak) KASAM_LAMBDA {
    for (int64_t at = 0; at < width; ++at) {
      const Real value = Real(parameter[at]);
      const Real slope = sign * Real(grad[at]) + (penalty != 0 ? penalty * value : 0);
      const Real first = Real(mean[at]) + rate1 * (slope - Real(mean[at]));
      Real second = beta2 * Real(square[at]) + rate2 * slope * slope;
      mean[at] = T(first), square[at] = T(second);
      if constexpr (Amsgrad) peak[at] = T(second = std::max(second, Real(peak[at])));
      parameter[at] =
          T(value * shrink - step_size * first / (std::sqrt(second) * correction + eps));
    }
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto place = [offset = step.places[row] * width](void* data) {
      return static_cast<T*>(data) + offset;
    };
    update(gradient + row * width, place(step.parameter), place(step.mean), place(step.square),
           Amsgrad ? place(step.peak) : nullptr);
  }
}

inline void lazy_adam(const AdamStep& step) {
  const int threads = threads_for(double(step.rows) * double(20 + 2 * step.width));
  parallel_tasks(threads, threads, [&](int64_t part) {
    const Range rows = Range{0, step.rows}.part(part, threads);
    with_data(step.gradient, [&](const auto* gradient) {
      step.peak ? adam_on_rows<true>(step, rows, gradient)
                : adam_on_rows<false>(step, rows, gradient);
    });
  });
}

}  // namespace
}  // namespace kasam::cpu
