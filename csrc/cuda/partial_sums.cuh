// When blocks share a sum, each part goes to its own copy of the result, and the copies are added
// in a fixed order. Results are dense, so a copy has the result's strides.
#pragma once

#include "access.cuh"
#include "launch.cuh"

namespace kasam::cuda {

constexpr int kMaxResults = 3;

struct Parts {
  View results[kMaxResults];
  int64_t ends[kMaxResults] = {};  // within one part
  void* data = nullptr;
  int64_t count = 1;
  int slices = 1;

  __host__ __device__ int64_t size() const { return ends[kMaxResults - 1]; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) add_parts(const __grid_constant__ Parts parts) {
  const int items = kThreads / parts.slices, slice = threadIdx.x / items;
  const int64_t index = int64_t(blockIdx.x) * items + threadIdx.x % items;
  T sum = 0;
  if (index < parts.size()) {
    const T* values = static_cast<const T*>(parts.data) + index;
    for (int64_t part = slice; part < parts.count; part += parts.slices) {
      sum += values[part * parts.size()];
    }
  }
  sum = team_sum(sum, slice, parts.slices, items);
  if (slice > 0 || index >= parts.size()) return;
  const int which = (index >= parts.ends[0]) + (index >= parts.ends[1]);
  store(parts.results[which], index - (which ? parts.ends[which - 1] : 0), sum);
}

struct Result {
  View* view;
  int64_t elements;
};

// Points the results that are present at the first of `count` copies of type T.
template <class T>
Parts divert(const Queue& queue, int64_t count, std::initializer_list<Result> results) {
  Parts parts;
  parts.count = count;
  int index = 0;
  for (const Result& result : results) {
    parts.results[index] = *result.view;
    std::fill(parts.ends + index++, parts.ends + kMaxResults,
              parts.size() + (result.view->data ? result.elements : 0));
  }
  parts.data = queue.allocate(count * parts.size() * int64_t(sizeof(T)));
  T* next = static_cast<T*>(parts.data);
  for (const Result& result : results) {
    if (!result.view->data) continue;
    *result.view = {next, kDType<T>};
    next += result.elements;
  }
  return parts;
}

template <class T>
Parts divert_parameter_gradients(const Queue& queue, int64_t count, Task<T>& task) {
  const int64_t per_basis = task.edges * task.output_channels();
  return divert<T>(queue, count,
                   {{&task.grad_weight, per_basis * task.num_basis},
                    {&task.grad_base, per_basis},
                    {&task.grad_bias, task.output_channels()}});
}

// How many copies of the parameters' gradients there is room for.
template <class T>
int64_t affordable_copies(const Queue& queue, const Task<T>& task) {
  const int64_t elements = (task.edges * (task.num_basis + 1) + 1) * task.output_channels();
  return std::max<int64_t>(1, spare_bytes(queue) / (elements * int64_t(sizeof(T))));
}

// Writes the results, if they were diverted.
template <class T>
void finish(const Queue& queue, Parts parts) {
  if (!parts.data) return;
  const int64_t idle = ceil_div(int64_t{queue.processors} * kThreadsPerProcessor, parts.size());
  parts.slices = int(ceil_pow2(within(std::min(idle, parts.count / 4), 1, kWarp)));
  const Shape shape = {ceil_div(parts.size(), kThreads / parts.slices), kThreads,
                       kThreads * sizeof(T)};
  launch(queue, add_parts<T>, shape, parts);
}

}  // namespace kasam::cuda
