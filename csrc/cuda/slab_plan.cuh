// Decides on the host whether the slab kernels pay, and sizes their blocks.
#pragma once

#include <optional>

#include "partial_sums.cuh"
#include "relayout.cuh"
#include "slab.cuh"

namespace kasam::cuda {

// Whether whole aligned chunks of W can be read from a tensor with these other strides.
template <class W>
bool has_chunks(const View& view, int64_t outputs, int64_t output_stride,
                std::initializer_list<int64_t> strides) {
  int64_t all = outputs;
  for (const int64_t stride : strides) all |= stride;
  return view.dtype == kDType<W> && output_stride == 1 && all % Slab<W>::kPerChunk == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % kChunkBytes == 0;
}

template <class W>
bool weight_has_chunks(const Problem& problem) {
  const Table& w = problem.weight;
  return has_chunks<W>(w, problem.outputs, w.output,
                       {w.input, w.tap[0], w.tap[1], w.tap[2], w.basis});
}

template <class W>
bool gradient_has_chunks(const Problem& problem) {
  const Signal& g = problem.y;
  return has_chunks<W>(g, problem.outputs, g.channel, {g.sample, g.axis[0], g.axis[1], g.axis[2]});
}

// A bfloat16 slab must round nothing, and pays only when its wider lines are used.
inline bool suits_bfloat16_slabs(const Problem& problem) {
  return weight_has_chunks<__nv_bfloat16>(problem) && problem.outputs > Slab<float>::kWidth &&
         (!problem.base.data || problem.base.dtype == DType::kBFloat16);
}

// The part of the plan that both kernels share, if slabs pay. A block has `tile_columns` floats for
// each of its rows: beside the slabs, or in their place once they are done with.
template <class W>
std::optional<SlabPlan> plan_slabs(const Queue& queue, const Task<float>& task, int64_t rows,
                                   int64_t tile_columns, bool tile_beside_slabs) {
  using S = Slab<W>;
  const int64_t lines = task.staged_rows(), slab_bytes = lines * kLineBytes;
  const double work = double(task.rows) * double(task.edges) * double(task.output_channels());
  // Copying a line costs about as much as reading it from global memory in the first place.
  const bool reuses_lines = rows * (task.order + 1) * task.num_levels >= lines;
  if (task.outputs <= 4 || rows < kWarp || !reuses_lines || work < queue.processors * 16384.0) {
    return std::nullopt;
  }
  SlabPlan plan = {};
  // Only a long slab needs every row that the registers can hold to repay its copy.
  int64_t threads =
      within(ceil_pow2(ceil_div(rows, S::kRows)), 64, lines > 64 ? kSlabThreads : 256);
  const auto bytes = [&](int64_t batch) {
    const int64_t slabs = 2 * batch * slab_bytes,
                  tile = tile_columns * (threads * S::kRows + 1) * 4;
    return tile_beside_slabs ? slabs + tile : std::max(slabs, tile);
  };
  while (threads > 64 && bytes(1) > queue.shared_limit) threads /= 2;
  if (bytes(1) > queue.shared_limit) return std::nullopt;
  const int64_t room = queue.shared_limit / (kSlabThreads / threads);
  for (plan.batch = 8; plan.batch > 1 && bytes(plan.batch) > room;) plan.batch /= 2;

  plan.shape = {0, threads, bytes(plan.batch)};
  plan.row_tiles = unsigned(ceil_div(rows, threads * S::kRows));
  plan.output_tiles = unsigned(ceil_div(task.outputs, S::kWidth));
  plan.crew = int(within(threads / plan.batch, kChunks, threads));
  plan.copies_chunks = weight_has_chunks<W>(task);
  return plan;
}

inline int64_t resident_blocks(const Queue& queue, const SlabPlan& plan) {
  return resident_blocks(queue, plan.shape.shared_bytes, kSlabThreads / plan.shape.threads);
}

template <class W>
bool try_slab_forward(const Queue& queue, Task<float> task) {
  auto plan = plan_slabs<W>(queue, task, task.rows, Slab<W>::kWidth, false);
  if (!plan) return false;
  const int64_t tiles = task.groups * plan->row_tiles * plan->output_tiles;
  const int64_t results = task.rows * task.output_channels();
  // Share out the edges only as far as fills the card, and a share outweighs its partial sums.
  const int64_t shares = std::min({resident_blocks(queue, *plan) / tiles, task.edges / 8,
                                   spare_bytes(queue) / (results * int64_t(sizeof(float)))});
  plan->share = ceil_div(task.edges, std::max<int64_t>(shares, 1));
  plan->shares = unsigned(ceil_div(task.edges, plan->share));
  plan->shape.blocks = tiles * plan->shares;
  plan->writes_along_rows = runs_along_rows(task.y, task.output_size, task.output_channels());
  plan->part_size = results;

  put_channels_first(queue, task);
  const Parts parts =
      plan->shares > 1 ? divert<float>(queue, plan->shares, {{&task.y, results}}) : Parts{};
  launch(queue, slab_forward<W>, plan->shape, task, *plan);
  finish<float>(queue, parts);
  return true;
}

template <class W>
std::optional<SlabPlan> plan_slab_input_gradient(const Queue& queue, const Task<float>& task) {
  // More inputs in a block means fewer reads of the upstream gradient.
  for (int64_t most = 16; most >= 4; most /= 2) {
    auto plan = plan_slabs<W>(queue, task, task.pixels, std::min(most, task.inputs), true);
    if (!plan) continue;
    const int64_t tiles = task.groups * plan->row_tiles;
    plan->share = within(ceil_div(tiles * task.inputs, resident_blocks(queue, *plan)), 1,
                         std::min(most, task.inputs));
    plan->shares = unsigned(ceil_div(task.inputs, plan->share));
    plan->shape.blocks = tiles * plan->shares;
    plan->writes_along_rows = runs_along_rows(task.grad_x, task.size, task.channels());
    return plan;
  }
  return std::nullopt;
}

}  // namespace kasam::cuda
