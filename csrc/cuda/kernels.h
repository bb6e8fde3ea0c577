// The entry to the CUDA kernels.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace kasam::cuda {

struct Queue {
  cudaStream_t stream;
  int processors;    // streaming multiprocessors
  int shared_limit;  // bytes of shared memory that a block may ask for
  // Device memory that stays valid for the work queued before the call returns.
  std::function<void*(int64_t bytes)> allocate;
};

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Throws if the current device cannot run the kernels.
void probe();

// These return once the work is queued.
void forward(const Problem& problem, const Queue& queue);
void backward(const Problem& problem, const Queue& queue);

}  // namespace kasam::cuda
