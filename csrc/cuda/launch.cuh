// Queues kernels on the caller's stream.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "kernels.h"
#include "task.h"

namespace kasam::cuda {

constexpr int kThreads = 256;
constexpr int kThreadsPerProcessor = 2048;

inline int64_t ceil_pow2(int64_t value) { return int64_t{1} << ceil_log2(value); }

inline int64_t within(int64_t value, int64_t lo, int64_t hi) {
  return std::max(lo, std::min(value, hi));
}

inline int64_t element_size(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

template <class T>
constexpr DType kDType = sizeof(T) == 8   ? DType::kFloat64
                         : sizeof(T) == 4 ? DType::kFloat32
                                          : DType::kBFloat16;

// Scratch that does not follow the size of x or of the weights stays within this.
inline int64_t spare_bytes(const Queue& queue) { return queue.processors * int64_t{128 << 10}; }

// The blocks that the card runs at once, when registers allow `most` on each multiprocessor.
inline int64_t resident_blocks(const Queue& queue, int64_t shared_bytes, int64_t most) {
  constexpr int kReserved = 1024;  // by the driver, for each block
  return queue.processors *
         within((queue.shared_limit + kReserved) / (shared_bytes + kReserved), 1, most);
}

struct Shape {
  int64_t blocks = 0, threads = kThreads, shared_bytes = 0;
};

template <class... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), const Shape& shape,
            const Parameters&... arguments) {
  if (shape.blocks > INT32_MAX) throw std::invalid_argument("the problem is too large for a grid");
  if (shape.shared_bytes > 48 << 10) {
    // Always the card's limit, so that host threads cannot lower it for one another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.shared_limit));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(shape.blocks));
  config.blockDim = dim3(unsigned(shape.threads));
  config.dynamicSmemBytes = size_t(shape.shared_bytes);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace kasam::cuda
