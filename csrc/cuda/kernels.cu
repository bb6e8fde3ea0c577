// Chooses the kernels for a problem. They are all compiled here, so CUDA's headers are parsed once.
#include "columns.cuh"
#include "gather.cuh"
#include "kernels.h"
#include "slab_plan.cuh"
#include "sorted_runs.cuh"

namespace kasam::cuda {
namespace {

template <class T>
Task<T> take_samples(const Task<T>& task, int64_t first, int64_t most) {
  Task<T> part = task;
  part.samples = std::min(most, task.samples - first);
  part.rows = task.rows / task.samples * part.samples;
  part.pixels = task.pixels / task.samples * part.samples;
  for (Signal* signal : {&part.x, &part.scale, &part.y, &part.grad_x}) {
    if (!signal->data) continue;
    signal->data =
        static_cast<char*>(signal->data) + first * signal->sample * element_size(signal->dtype);
  }
  return part;
}

// The input gradient by slabs of type W where they pay, and the others by sorted runs.
template <class T, class W>
void wide_backward(const Queue& queue, Task<T> task) {
  bool by_slabs = false;
  if constexpr (sizeof(T) == 4) {
    by_slabs = task.grad_x.data && plan_slab_input_gradient<W>(queue, task);
  }
  const bool by_runs = wants_parameters(task);
  if (task.grad_x.data && !by_slabs) run_gather_input_gradient(queue, task);
  if (!by_slabs && !by_runs) return;
  put_channels_first(queue, task);

  // A copy of the upstream gradient can be far larger than x, so it takes some samples at a time.
  const bool suits_runs = has_even_rows(task.y, task.output_size, task.samples) &&
                          (task.outputs == 1 || task.y.channel <= 1);
  const bool packs = (by_slabs && !gradient_has_chunks<W>(task)) || (by_runs && !suits_runs);
  int64_t group_pitch = task.outputs, samples = task.samples;
  View packed = {nullptr, by_slabs ? kDType<W> : task.y.dtype};
  if (packs) {
    if (by_slabs) group_pitch = ceil_div(task.outputs, Slab<W>::kPerChunk) * Slab<W>::kPerChunk;
    const int64_t x_bytes = task.pixels * task.channels() * element_size(task.x.dtype);
    const int64_t sample_bytes =
        task.rows / task.samples * task.groups * group_pitch * element_size(packed.dtype);
    const int64_t fit = within((2 * x_bytes + spare_bytes(queue)) / sample_bytes, 1, samples);
    samples = ceil_div(samples, ceil_div(samples, fit));
    packed.data = queue.allocate(samples * sample_bytes);
  }

  RunsPlan runs = {};
  Parts parts;
  if (by_runs) {
    runs = plan_sorted_runs(queue, take_samples(task, 0, samples));
    const auto holds_sums = [](const View& view) { return !view.data || view.dtype == kDType<T>; };
    if (runs.shares > 1 || !holds_sums(task.grad_weight) || !holds_sums(task.grad_base) ||
        !holds_sums(task.grad_bias)) {
      parts = divert_parameter_gradients(queue, runs.shares, task);
    }
    runs.part_size = parts.size();
    runs.group_pitch = group_pitch;
  }

  for (int64_t first = 0; first < task.samples; first += samples) {
    Task<T> part = take_samples(task, first, samples);
    if (packs) part.y = pack_gradient(queue, part, packed, group_pitch);
    if constexpr (sizeof(T) == 4) {
      if (by_slabs) {
        if (auto plan = plan_slab_input_gradient<W>(queue, part)) {
          plan->group_pitch = group_pitch;
          launch(queue, slab_input_gradient<W>, plan->shape, part, *plan);
        } else {
          run_gather_input_gradient(queue, take_samples(task, first, samples));
        }
      }
    }
    if (by_runs) {
      runs.row_pitch = row_stride(part.y, part.output_size);
      launch(queue, sorted_runs<T>, runs.shape, part, runs);
      runs.starts_sums = false;
    }
  }
  finish<T>(queue, parts);
}

}  // namespace

void probe() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, add_parts<float>));
}

void forward(const Problem& problem, const Queue& queue) {
  if (problem.x.dtype == DType::kFloat64) return run_gather_forward(queue, Task<double>(problem));
  const Task<float> task(problem);
  const bool done = try_column_forward(queue, task) ||
                    (suits_bfloat16_slabs(task) ? try_slab_forward<__nv_bfloat16>(queue, task)
                                                : try_slab_forward<float>(queue, task));
  if (!done) run_gather_forward(queue, task);
}

void backward(const Problem& problem, const Queue& queue) {
  if (problem.x.dtype == DType::kFloat64) {
    return wide_backward<double, double>(queue, Task<double>(problem));
  }
  Task<float> task(problem);
  try_column_backward(queue, task);
  if (suits_bfloat16_slabs(task) && task.y.dtype == DType::kBFloat16) {
    wide_backward<float, __nv_bfloat16>(queue, task);
  } else {
    wide_backward<float, float>(queue, task);
  }
}

}  // namespace kasam::cuda
