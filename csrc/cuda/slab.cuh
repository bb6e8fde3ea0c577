// The forward pass and the input gradient for many rows and outputs, with the weights in shared
// memory.
//
// A slab is all K weights of one edge for a tile of outputs: K lines of 128 bytes, each as wide as
// the banks. A thread owns whole rows, so bases never leave its registers. It reads a line as eight
// 16-byte chunks, in an order that depends on its lane, so that the eight threads that shared
// memory serves together meet no bank conflict whichever cells they are in. The next slabs arrive
// by asynchronous copies meanwhile.
//
// W is the type of the slab: float, or bfloat16, which fits twice the outputs in a line.
#pragma once

#include <cuda_pipeline.h>

#include "partial_sums.cuh"
#include "spline.cuh"

namespace kasam::cuda {

constexpr int kChunkBytes = 16, kChunks = 8, kLineBytes = kChunks * kChunkBytes;
constexpr int kSlabThreads = 512;  // at most; they fill a multiprocessor's registers
constexpr int kSlabValues = 64;    // sums, or upstream gradients, in each thread's registers

template <class W>
struct Slab {
  static constexpr int kPerChunk = kChunkBytes / sizeof(W);
  static constexpr int kWidth = kChunks * kPerChunk;
  static constexpr int kRows = kSlabValues / kWidth;  // of each thread

  static KASAM_DEVICE float element(const uint4& chunk, int index) {
    const unsigned words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if (sizeof(W) == 4) return __uint_as_float(words[index % 4]);
    return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000u : words[index / 2] << 16);
  }
};

struct SlabPlan {
  Shape shape;
  unsigned row_tiles, output_tiles, shares;
  int64_t share;  // edges of a forward block; inputs of a backward one
  int batch;      // slabs that are staged together
  int crew;       // threads that copy one slab
  bool copies_chunks;
  bool writes_along_rows;
  int64_t part_size;    // from one share's copy of y to the next
  int64_t group_pitch;  // of the upstream gradient
};

// Some slabs of one tile of outputs.
struct Batch {
  int64_t group, first_output, first_edge, edge_step;
  int count;
};

template <class W>
KASAM_DEVICE void stage(const Task<float>& task, const SlabPlan& plan, const Batch& batch,
                        int first_slab) {
  using S = Slab<W>;
  const int lines = task.staged_rows(), member = threadIdx.x % plan.crew;
  const int64_t first = batch.group * task.outputs + batch.first_output;
  const int width = int(least<int64_t>(S::kWidth, task.outputs - batch.first_output));
  uint4* slabs = shared_as<uint4>() + first_slab * lines * kChunks;
  const auto edge_of = [&](int slab) {
    return unravel(batch.first_edge + slab * batch.edge_step, task.kernel, task.spatial);
  };

  const int column = member % kChunks * S::kPerChunk;
  KASAM_ROLLED
  for (int slab = threadIdx.x / plan.crew; slab < batch.count; slab += blockDim.x / plan.crew) {
    const int64_t start = offset_of(task.weight, edge_of(slab), first + column, task.spatial);
    KASAM_ROLLED
    for (int index = 0; index < task.num_levels; ++index) {
      const Level level = task.levels[index];
      uint4* origin = slabs + (slab * lines + task.staged_origin(index)) * kChunks;
      const int step = plan.crew / kChunks;
      KASAM_ROLLED
      for (int basis = member / kChunks - task.margin(); basis < level.num_basis + task.margin();
           basis += step) {
        uint4* chunk = origin + basis * kChunks + member % kChunks;
        const int row = weight_row(task, level, basis);
        const int64_t offset = start + row * task.weight.basis;
        if (row < 0 || column >= width) {
          *chunk = uint4{};
        } else if (sizeof(W) == 2 || plan.copies_chunks) {
          const W* source = static_cast<const W*>(task.weight.data) + offset;
          __pipeline_memcpy_async(chunk, source, kChunkBytes);
          // The rest of the level needs no checks.
          KASAM_ROLLED
          for (; basis + step < level.num_basis; basis += step) {
            __pipeline_memcpy_async(chunk += step * kChunks, source += step * task.weight.basis,
                                    kChunkBytes);
          }
        } else {
          unsigned words[4] = {};
          with_elements<float>(task.weight, [&](const auto* data) {
            KASAM_UNROLL
            for (int j = 0; j < 4; ++j) {
              if (column + j >= width) continue;
              words[j] = __float_as_uint(float(data[offset + j * task.weight.output]));
            }
          });
          *chunk = uint4{words[0], words[1], words[2], words[3]};
        }
      }
    }
  }
  __pipeline_commit();

  if (!task.base.data) return;
  KASAM_ROLLED
  for (int index = threadIdx.x; index < batch.count * S::kWidth; index += blockDim.x) {
    const int slab = index / S::kWidth, output = index % S::kWidth;
    const int64_t offset = offset_of(task.base, edge_of(slab), first + output, task.spatial);
    W* line = reinterpret_cast<W*>(slabs + (slab * lines + task.staged_base_row()) * kChunks);
    line[output] = output < width ? load<float>(task.base, offset) : 0.0f;
  }
}

// Once every thread has passed this, the staged batch is whole and the one before it is free.
KASAM_DEVICE void await_batch() {
  __pipeline_wait_prior(0);
  __syncthreads();
}

// Chunk j of a thread is chunk j ^ rotation() of the line.
KASAM_DEVICE int rotation() { return threadIdx.x % kChunks; }

// Calls `use(factor, line)` for each line of a slab that x touches, where `line(j)` reads a chunk.
template <int Next, class Use>
KASAM_DEVICE void for_each_line(const Task<float>& task, int slab, int64_t channel, float x,
                                float scale, Use use) {
  // The base term is one more level, of one line, so that `use` is inlined once.
  KASAM_ROLLED
  for (int level = 0; level < task.num_levels + (task.base.data != nullptr); ++level) {
    Window<float> window;
    int first = task.staged_base_row(), count = 1;
    if (level < task.num_levels) {
      const Located<float> place = locate_value(task, level, channel, x);
      window = bases<Next>(task, place, scale);
      first = task.staged_origin(level) + place.cell;
      count = task.order + 1;
    } else {
      window.value[0] = scale * silu<Next>(task, x);
    }
    unsigned address = (slab * task.staged_rows() + first) * kLineBytes + rotation() * kChunkBytes;
    KASAM_ROLLED
    for (; count > 0; --count, address += kLineBytes) {
      use(window.pop(), [&](int j) {
        return *reinterpret_cast<const uint4*>(shared_as<char>() + (address ^ (j * kChunkBytes)));
      });
    }
  }
}

// Calls `write(row, column, value)` for a tile that is stored by columns, `rows + 1` apart, with
// neighbouring threads on neighbouring elements of the result.
template <class Write>
KASAM_DEVICE void write_tile(const float* tile, int rows, int columns, bool along_rows,
                             Write write) {
  KASAM_ROLLED
  for (unsigned index = threadIdx.x; index < unsigned(rows * columns); index += blockDim.x) {
    const unsigned divisor = along_rows ? rows : columns;
    const int slow = index / divisor, fast = index % divisor;
    const int row = along_rows ? fast : slow, column = along_rows ? slow : fast;
    write(row, column, tile[column * (rows + 1) + row]);
  }
}

// A block has a tile of rows, a tile of outputs and a share of the edges.
template <class W>
__global__ void __launch_bounds__(kSlabThreads, 1)
    slab_forward(const __grid_constant__ Task<float> task, const __grid_constant__ SlabPlan plan) {
  using S = Slab<W>;
  const int rows = blockDim.x * S::kRows;
  unsigned group = blockIdx.x;
  const int64_t first_row = int64_t(peel(group, plan.row_tiles)) * rows;
  const int64_t first_output = int64_t(peel(group, plan.output_tiles)) * S::kWidth;
  const unsigned share = peel(group, plan.shares);
  const int64_t first_edge = share * plan.share;
  const int64_t end = least(first_edge + plan.share, task.edges);

  float sums[S::kRows][kChunks][S::kPerChunk] = {};
  // The loop starts a batch early, to stage the first one.
  int half = 0;
  for (int64_t start = first_edge - plan.batch; start < end; start += plan.batch, half ^= 1) {
    await_batch();
    const int64_t next = start + plan.batch;
    if (next < end) {
      const int count = int(least<int64_t>(plan.batch, end - next));
      stage<W>(task, plan, {group, first_output, next, 1, count}, (half ^ 1) * plan.batch);
    }
    if (start < first_edge) continue;
    KASAM_ROLLED
    for (int slab = 0; slab < plan.batch && start + slab < end; ++slab) {
      const Point edge = unravel(start + slab, task.kernel, task.spatial);
      const int64_t channel = group * task.inputs + edge.outer;
      Input<float> inputs[S::kRows];
      KASAM_UNROLL
      for (int r = 0; r < S::kRows; ++r) {
        const int64_t row = first_row + r * blockDim.x + threadIdx.x;
        if (row >= task.rows) continue;
        inputs[r] = read_input(task, unravel(row, task.output_size, task.spatial), edge, channel);
      }
      KASAM_UNROLL
      for (int r = 0; r < S::kRows; ++r) {
        if (!inputs[r].present) continue;
        for_each_line<0>(task, half * plan.batch + slab, channel, inputs[r].x, inputs[r].scale,
                         [&](float factor, auto line) {
                           KASAM_UNROLL
                           for (int j = 0; j < kChunks; ++j) {
                             const uint4 chunk = line(j);
                             KASAM_UNROLL
                             for (int e = 0; e < S::kPerChunk; ++e) {
                               sums[r][j][e] += factor * S::element(chunk, e);
                             }
                           }
                         });
      }
    }
  }

  __syncthreads();
  float* tile = shared_as<float>();
  KASAM_UNROLL
  for (int index = 0; index < kSlabValues; ++index) {
    const int r = index / S::kWidth, j = index % S::kWidth / S::kPerChunk, e = index % S::kPerChunk;
    const int column = (j ^ rotation()) * S::kPerChunk + e;
    tile[column * (rows + 1) + r * blockDim.x + threadIdx.x] = sums[r][j][e];
  }
  __syncthreads();
  const int columns = int(least<int64_t>(S::kWidth, task.outputs - first_output));
  write_tile(tile, rows, columns, plan.writes_along_rows, [&](int down, int across, float sum) {
    if (first_row + down >= task.rows) return;
    const Point row = unravel(first_row + down, task.output_size, task.spatial);
    const int64_t output = group * task.outputs + first_output + across;
    if (task.bias.data && share == 0) sum += load<float>(task.bias, output * task.bias.output);
    store(task.y, share * plan.part_size + offset_of(task.y, row, output, task.spatial), sum);
  });
}

// A block has a tile of pixels and a share of the inputs. It makes one pass over them for each
// kernel tap and tile of outputs, with that part of the upstream gradient in registers. The
// gradient has type W, and each group's row is whole chunks.
template <class W>
__global__ void __launch_bounds__(kSlabThreads, 1)
    slab_input_gradient(const __grid_constant__ Task<float> task,
                        const __grid_constant__ SlabPlan plan) {
  using S = Slab<W>;
  const int rows = blockDim.x * S::kRows;
  unsigned group = blockIdx.x;
  const int64_t first_pixel = int64_t(peel(group, plan.row_tiles)) * rows;
  const unsigned first_input = peel(group, plan.shares) * unsigned(plan.share);
  const int inputs = int(least(plan.share, task.inputs - first_input));
  const auto channel_of = [&](int input) { return group * task.inputs + first_input + input; };
  const auto pixel_of = [&](int down) {
    return unravel(first_pixel + down, task.size, task.spatial);
  };

  float* sums = shared_as<float>() + 2 * plan.batch * task.staged_rows() * kLineBytes / 4;
  for (int index = threadIdx.x; index < inputs * (rows + 1); index += blockDim.x) sums[index] = 0;

  struct Step {
    unsigned tap, tile;
    int input;
  };
  const auto after = [&](const Step& step) -> Step {
    if (step.input + plan.batch < inputs) return {step.tap, step.tile, step.input + plan.batch};
    if (step.tile + 1 < plan.output_tiles) return {step.tap, step.tile + 1, 0};
    return {step.tap + 1, 0, 0};
  };
  float upstream[S::kRows][kChunks][S::kPerChunk] = {};
  bool present[S::kRows] = {};
  // The loop starts a step early, to stage the first batch.
  Step step = {0, 0, -plan.batch};
  for (int half = 0; step.tap < task.taps; step = after(step), half ^= 1) {
    await_batch();
    if (const Step next = after(step); next.tap < task.taps) {
      const Batch batch = {group, int64_t(next.tile) * S::kWidth,
                           (first_input + next.input) * task.taps + next.tap, task.taps,
                           least(plan.batch, inputs - next.input)};
      stage<W>(task, plan, batch, (half ^ 1) * plan.batch);
    }

    if (step.input == 0) {
      const Point edge = unravel(step.tap, task.kernel, task.spatial);
      const int64_t first_output = int64_t(step.tile) * S::kWidth;
      const int width = int(least<int64_t>(S::kWidth, task.outputs - first_output));
      KASAM_UNROLL
      for (int r = 0; r < S::kRows; ++r) {
        const int down = r * blockDim.x + threadIdx.x;
        Point row = {};
        present[r] = first_pixel + down < task.pixels && find_row(task, pixel_of(down), edge, row);
        const int64_t offset =
            offset_of(task.y, row, 0, task.spatial) + group * plan.group_pitch + first_output;
        KASAM_UNROLL
        for (int j = 0; j < kChunks; ++j) {
          const int column = (j ^ rotation()) * S::kPerChunk;
          const W* source = static_cast<const W*>(task.y.data) + offset + column;
          uint4 chunk = {};
          if (present[r] && column < width) chunk = *reinterpret_cast<const uint4*>(source);
          KASAM_UNROLL
          for (int e = 0; e < S::kPerChunk; ++e) upstream[r][j][e] = S::element(chunk, e);
        }
      }
    }

    KASAM_ROLLED
    for (int slab = 0; step.input >= 0 && slab < least(plan.batch, inputs - step.input); ++slab) {
      const int64_t channel = channel_of(step.input + slab);
      float x[S::kRows] = {};
      KASAM_UNROLL
      for (int r = 0; r < S::kRows; ++r) {
        if (!present[r]) continue;
        const Point pixel = pixel_of(r * blockDim.x + threadIdx.x);
        x[r] = load<float>(task.x, offset_of(task.x, pixel, channel, task.spatial));
      }
      KASAM_UNROLL
      for (int r = 0; r < S::kRows; ++r) {
        if (!present[r]) continue;
        float slope = 0;
        for_each_line<1>(task, half * plan.batch + slab, channel, x[r], 1.0f,
                         [&](float factor, auto line) {
                           float dots[4] = {};
                           KASAM_UNROLL
                           for (int j = 0; j < kChunks; ++j) {
                             const uint4 chunk = line(j);
                             KASAM_UNROLL
                             for (int e = 0; e < S::kPerChunk; ++e) {
                               dots[e % 4] += upstream[r][j][e] * S::element(chunk, e);
                             }
                           }
                           slope += factor * ((dots[0] + dots[1]) + (dots[2] + dots[3]));
                         });
        sums[(step.input + slab) * (rows + 1) + r * blockDim.x + threadIdx.x] += slope;
      }
    }
  }

  __syncthreads();
  write_tile(sums, rows, inputs, plan.writes_along_rows, [&](int down, int across, float sum) {
    if (first_pixel + down >= task.pixels) return;
    store(task.grad_x, offset_of(task.grad_x, pixel_of(down), channel_of(across), task.spatial),
          sum);
  });
}

}  // namespace kasam::cuda
