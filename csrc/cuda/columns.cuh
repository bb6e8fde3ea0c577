// Kernels for one to four outputs, where reading x is most of the work.
//
// A column is an edge of a group, and a strip is up to 32 neighbouring columns. Each lane of a warp
// stays on one column of a strip, so warps read whole lines of x, and its weights lie in its own
// bank of shared memory. Strips narrower than a warp repeat across it, on further rows. For the
// parameters' gradients every thread has a private histogram, so there are no atomics.
//
// The `Plain` kernels also assume one output.
#pragma once

#include "partial_sums.cuh"
#include "relayout.cuh"
#include "spline.cuh"

namespace kasam::cuda {

constexpr int kFewOutputs = 4;
constexpr int kColumnThreads = 512;  // of the forward kernel

template <bool Plain>
struct Columns {
  static constexpr int kOutputs = Plain ? 1 : kFewOutputs;
  static constexpr int kWindow = Plain ? kPlainOrder + 1 : kMaxWindow;
  static constexpr int kRows = Plain ? 8 : 1;  // whose loads are in flight together
};

struct ColumnsPlan {
  int width;  // of a strip
  unsigned strips;
  int64_t share;  // rows of a block
  int64_t part_size;
};

// Lets a Plain kernel compile its loop for the extrapolation at hand.
template <bool Plain, class Run>
KASAM_DEVICE void with_extrapolation(Extrapolation mode, Run run) {
  if (Plain && mode == Extrapolation::kFade) {
    run(Extrapolation::kFade);
  } else {
    if (Plain) __builtin_assume(mode != Extrapolation::kFade);
    run(mode);
  }
}

struct Column {
  bool exists;
  Point edge;
  int64_t channel, first_output;
};

KASAM_DEVICE Column column_of(const Task<float>& task, const ColumnsPlan& plan, unsigned strip,
                              bool spatial) {
  const unsigned count = unsigned(task.groups * task.edges);
  const unsigned index = strip * plan.width + (threadIdx.x & (plan.width - 1));
  unsigned group = least(index, count - 1);
  const Point edge = unravel(peel(group, unsigned(task.edges)), task.kernel, spatial);
  return {index < count, edge, group * task.inputs + edge.outer, group * task.outputs};
}

// Fills table[output][staged row][lane].
KASAM_DEVICE void stage_column(const Task<float>& task, const Column& column, float* table) {
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  table += threadIdx.x % kWarp;
  KASAM_ROLLED
  for (int j = 0; j < task.outputs; ++j, table += task.staged_rows() * kWarp) {
    const int64_t output = column.first_output + j;
    const int64_t start = offset_of(task.weight, column.edge, output, task.spatial);
    KASAM_ROLLED
    for (int index = 0; index < task.num_levels; ++index) {
      const Level level = task.levels[index];
      KASAM_ROLLED
      for (int basis = warp - task.margin(); basis < level.num_basis + task.margin();
           basis += warps) {
        const int row = weight_row(task, level, basis);
        table[(task.staged_origin(index) + basis) * kWarp] =
            row < 0 ? 0 : load<float>(task.weight, start + row * task.weight.basis);
      }
    }
    if (warp == 0 && task.base.data) {
      table[task.staged_base_row() * kWarp] =
          load<float>(task.base, offset_of(task.base, column.edge, output, task.spatial));
    }
  }
}

// Reads `Count` rows of a column that are `step` apart, of which the first `present` exist.
template <bool Plain, int Count>
KASAM_DEVICE void read_column(const Task<float>& task, const Column& column, int64_t first,
                              int step, int present, Input<float> (&inputs)[Count]) {
  if constexpr (Plain) {
    with_elements<float>(task.x, [&](const auto* data) {
      data += first * task.x.sample + column.channel * task.x.channel;
      KASAM_UNROLL
      for (int r = 0; r < Count; ++r, data += step * task.x.sample) {
        inputs[r] = {r < present ? float(*data) : 0.0f, 1.0f, r < present};
      }
    });
  } else if (present > 0) {
    const Point row = unravel(first, task.output_size, task.spatial);
    inputs[0] = read_input(task, row, column.edge, column.channel);
  }
}

// How many of `Count` rows, `step` apart, come before `end`.
template <int Count>
KASAM_DEVICE int rows_before(int64_t first, int step, int64_t end) {
  if (first + (Count - 1) * step < end) return Count;
  return first < end ? int(end - first - 1) / step + 1 : 0;
}

// For one group and no spatial axes. A block keeps every strip's weights.
template <bool Plain>
__global__ void __launch_bounds__(kColumnThreads, 2)
    column_forward(const __grid_constant__ Task<float> task,
                   const __grid_constant__ ColumnsPlan plan) {
  using C = Columns<Plain>;
  const int outputs = Plain ? 1 : int(task.outputs), order = Plain ? kPlainOrder : task.order;
  const int table_size = task.staged_rows() * kWarp;
  for (unsigned strip = 0; strip < plan.strips; ++strip) {
    stage_column(task, column_of(task, plan, strip, false),
                 shared_as<float>() + strip * outputs * table_size);
  }
  __syncthreads();

  const int step = kColumnThreads / plan.width, member = threadIdx.x & (plan.width - 1);
  const int down = threadIdx.x / plan.width;
  const int64_t end = least((blockIdx.x + 1) * plan.share, task.rows);
  for (int64_t start = blockIdx.x * plan.share; start < end; start += C::kRows * step) {
    const int present = rows_before<C::kRows>(start + down, step, end);
    float sums[C::kRows][C::kOutputs] = {};
    KASAM_ROLLED
    for (int channel = member; channel < task.inputs; channel += kWarp) {
      const float* table =
          shared_as<float>() + channel / kWarp * outputs * table_size + threadIdx.x % kWarp;
      Input<float> inputs[C::kRows];
      read_column<Plain>(task, {true, {channel}, channel, 0}, start + down, step, present, inputs);
      const auto add = [&](int r, int row, float factor) {
        KASAM_UNROLL
        for (int j = 0; j < C::kOutputs; ++j) {
          if (j < outputs) sums[r][j] += factor * table[j * table_size + row * kWarp];
        }
      };
      with_extrapolation<Plain>(task.extrapolation, [&](Extrapolation mode) {
        KASAM_ROLLED
        for (int level = 0; level < task.num_levels; ++level) {
          KASAM_UNROLL
          for (int r = 0; r < C::kRows; ++r) {
            const auto place = locate_value<Plain>(task, level, channel, inputs[r].x, mode);
            const auto window = bases<0, Plain>(task, place, inputs[r].scale, mode);
            KASAM_UNROLL
            for (int s = 0; s < C::kWindow; ++s) {
              if (s <= order) add(r, task.staged_origin(level) + place.cell + s, window.value[s]);
            }
          }
        }
      });
      if (!task.base.data) continue;
      KASAM_UNROLL
      for (int r = 0; r < C::kRows; ++r) {
        add(r, task.staged_base_row(), inputs[r].scale * silu<0, Plain>(task, inputs[r].x));
      }
    }

    KASAM_ROLLED
    for (int gap = plan.width / 2; gap > 0; gap /= 2) {
      KASAM_UNROLL
      for (int index = 0; index < C::kRows * C::kOutputs; ++index) {
        float& sum = sums[index / C::kOutputs][index % C::kOutputs];
        sum += __shfl_xor_sync(~0u, sum, gap);
      }
    }
    // Every lane of a strip has all the sums, so each writes one.
    KASAM_ROLLED
    for (int index = member; index < present * outputs; index += plan.width) {
      float sum = 0;
      KASAM_UNROLL
      for (int each = 0; each < C::kRows * C::kOutputs; ++each) {
        if (each == index) sum = sums[each / C::kOutputs][each % C::kOutputs];
      }
      const int r = Plain ? index : 0, output = Plain ? 0 : index;
      if (task.bias.data) sum += load<float>(task.bias, output * task.bias.output);
      store(task.y, (start + down + r * step) * task.y.sample + output * task.y.channel, sum);
    }
  }
}

// A block has one strip and a share of the rows. `grad_x` must be absent unless each value of x is
// read by exactly one row, at its own position.
template <bool Plain>
__global__ void __launch_bounds__(kThreads, 2)
    column_backward(const __grid_constant__ Task<float> task,
                    const __grid_constant__ ColumnsPlan plan) {
  using C = Columns<Plain>;
  const int outputs = Plain ? 1 : int(task.outputs), order = Plain ? kPlainOrder : task.order;
  const bool spatial = !Plain && task.spatial;
  const bool wants_x = task.grad_x.data;
  const bool wants_parameters = task.grad_weight.data || task.grad_base.data || task.grad_bias.data;
  const int threads = blockDim.x, table_size = task.staged_rows() * kWarp;
  const int bias_row = task.staged_rows(), histogram_size = (bias_row + 1) * threads;
  unsigned share = blockIdx.x;
  const unsigned strip = peel(share, plan.strips);
  const Column column = column_of(task, plan, strip, spatial);

  float* histograms = shared_as<float>() + (wants_x ? outputs * table_size : 0);
  float* histogram = histograms + threadIdx.x;  // [output][staged row, then the bias][thread]
  const float* table = shared_as<float>() + threadIdx.x % kWarp;
  if (wants_x) stage_column(task, column, shared_as<float>());
  for (int row = 0; wants_parameters && row < outputs * (bias_row + 1); ++row) {
    histogram[row * threads] = 0;
  }
  __syncthreads();

  const int step = threads / plan.width;
  const int64_t end = column.exists ? least((share + 1) * plan.share, task.rows) : 0;
  float base_sums[C::kOutputs] = {}, bias_sums[C::kOutputs] = {};
  for (int64_t first = share * plan.share + threadIdx.x / plan.width; first < end;
       first += C::kRows * step) {
    const int present = rows_before<C::kRows>(first, step, end);
    const Point row = unravel(first, task.output_size, spatial);
    Input<float> inputs[C::kRows];
    read_column<Plain>(task, column, first, step, present, inputs);
    float upstream[C::kRows][C::kOutputs], slopes[C::kRows] = {};
    with_elements<float>(task.y, [&](const auto* data) {
      data += offset_of(task.y, row, column.first_output, spatial);
      KASAM_UNROLL
      for (int r = 0; r < C::kRows; ++r, data += step * task.y.sample) {
        KASAM_UNROLL
        for (int j = 0; j < C::kOutputs; ++j) {
          upstream[r][j] = r < present && j < outputs ? float(data[j * task.y.channel]) : 0.0f;
          bias_sums[j] += upstream[r][j];
        }
      }
    });
    // A Plain kernel's absent rows go on with x and the upstream gradient at zero.
    if (!Plain && !inputs[0].present) continue;
    const auto weighted = [&](int r, int staged_row) {
      float dot = upstream[r][0] * table[staged_row * kWarp];
      KASAM_UNROLL
      for (int j = 1; j < C::kOutputs; ++j) {
        if (j < outputs) dot += upstream[r][j] * table[j * table_size + staged_row * kWarp];
      }
      return dot;
    };

    with_extrapolation<Plain>(task.extrapolation, [&](Extrapolation mode) {
      KASAM_ROLLED
      for (int level = 0; level < task.num_levels; ++level) {
        KASAM_UNROLL
        for (int r = 0; r < C::kRows; ++r) {
          const auto place = locate_value<Plain>(task, level, column.channel, inputs[r].x, mode);
          const int origin = task.staged_origin(level) + place.cell;
          if (wants_x) {
            const auto window = bases<1, Plain>(task, place, 1.0f, mode);
            KASAM_UNROLL
            for (int s = 0; s < C::kWindow; ++s) {
              if (s <= order) slopes[r] += window.value[s] * weighted(r, origin + s);
            }
          }
          if (!task.grad_weight.data) continue;
          const auto window = bases<0, Plain>(task, place, inputs[r].scale, mode);
          KASAM_UNROLL
          for (int j = 0; j < C::kOutputs; ++j) {
            if (j >= outputs) break;
            // All the loads come first: the compiler cannot tell that the bins are distinct.
            float* bins = histogram + j * histogram_size + origin * threads;
            float counts[C::kWindow];
            KASAM_UNROLL
            for (int s = 0; s < C::kWindow; ++s) counts[s] = s <= order ? bins[s * threads] : 0;
            KASAM_UNROLL
            for (int s = 0; s < C::kWindow; ++s) {
              if (s <= order) bins[s * threads] = counts[s] + window.value[s] * upstream[r][j];
            }
          }
        }
      }
    });
    if (task.grad_base.data) {
      KASAM_UNROLL
      for (int r = 0; r < C::kRows; ++r) {
        const float activation = inputs[r].scale * silu<0, Plain>(task, inputs[r].x);
        KASAM_UNROLL
        for (int j = 0; j < C::kOutputs; ++j) base_sums[j] += activation * upstream[r][j];
      }
    }
    if (!wants_x) continue;
    if (task.base.data) {
      KASAM_UNROLL
      for (int r = 0; r < C::kRows; ++r) {
        slopes[r] += silu<1, Plain>(task, inputs[r].x) * weighted(r, task.staged_base_row());
      }
    }
    with_elements<float>(task.grad_x, [&](auto* data) {
      data += offset_of(task.grad_x, row, column.channel, spatial);
      KASAM_UNROLL
      for (int r = 0; r < C::kRows; ++r, data += step * task.grad_x.sample) {
        if (r < present) *data = slopes[r];
      }
    });
  }
  if (!wants_parameters) return;

  KASAM_UNROLL
  for (int j = 0; j < C::kOutputs; ++j) {
    if (j >= outputs) break;
    histogram[j * histogram_size + task.staged_base_row() * threads] = base_sums[j];
    histogram[j * histogram_size + bias_row * threads] = bias_sums[j];
  }
  __syncthreads();
  if (!column.exists) return;

  // The threads of a column share out its rows. Each starts its sums at itself, in its own bank.
  const int down = threadIdx.x / plan.width;
  KASAM_ROLLED
  for (int j = 0; j < outputs; ++j) {
    const auto total = [&](int staged_row) {
      const float* bins = histograms + j * histogram_size + staged_row * threads;
      float sum = 0;
      for (int other = 0; other < threads; other += plan.width) {
        sum += bins[(threadIdx.x + other) & (threads - 1)];
      }
      return sum;
    };
    const auto write = [&](const Table& result, int64_t row, float sum) {
      const int64_t offset = offset_of(result, column.edge, column.first_output + j, spatial);
      store(result, share * plan.part_size + offset + row * result.basis, sum);
    };
    const bool periodic = task.extrapolation == Extrapolation::kPeriodic;
    KASAM_ROLLED
    for (int index = 0; task.grad_weight.data && index < task.num_levels; ++index) {
      const Level level = task.levels[index];
      KASAM_ROLLED
      for (int basis = down; basis < level.num_basis; basis += step) {
        float sum = 0;
        KASAM_ROLLED
        for (int alias = basis; alias < level.num_basis + (periodic ? order : 0);
             alias += level.num_basis) {
          sum += total(task.staged_origin(index) + alias);
        }
        write(task.grad_weight, level.first_row + basis, sum);
      }
    }
    if (down > 0) continue;
    if (task.grad_base.data) write(task.grad_base, 0, total(task.staged_base_row()));
    const bool first_edge = (strip * plan.width + threadIdx.x) % unsigned(task.edges) == 0;
    if (task.grad_bias.data && first_edge) write(task.grad_bias, 0, total(bias_row));
  }
}

inline int64_t column_table_bytes(const Task<float>& task) {
  return task.outputs * task.staged_rows() * kWarp * int64_t(sizeof(float));
}

inline ColumnsPlan plan_strips(int64_t columns, int64_t widest) {
  const int64_t width = std::min(ceil_pow2(columns), widest);
  return {int(width), unsigned(ceil_div(columns, width)), 0, 0};
}

inline bool try_column_forward(const Queue& queue, const Task<float>& task) {
  if (task.outputs > kFewOutputs || task.groups > 1 || task.spatial) return false;
  ColumnsPlan plan = plan_strips(task.inputs, kWarp);
  const int64_t bytes = plan.strips * column_table_bytes(task);
  // A block must read as many values of x as it stages weights.
  const int64_t fewest_rows = int64_t{task.staged_rows()} * (kWarp / plan.width);
  const int64_t blocks = std::min(resident_blocks(queue, bytes, 2), task.rows / fewest_rows);
  if (bytes > queue.shared_limit || blocks < ceil_div(queue.processors, 2)) return false;
  plan.share = ceil_div(task.rows, blocks);
  const bool plain = is_plain(task) && task.outputs == 1;
  launch(queue, plain ? column_forward<true> : column_forward<false>,
         {ceil_div(task.rows, plan.share), kColumnThreads, bytes}, task, plan);
  return true;
}

inline bool is_pointwise(const Problem& problem) {
  return std::all_of(problem.axes, problem.axes + kAxes, [](const Axis& axis) {
    return axis.kernel == 1 && axis.padding == 0 && axis.size == axis.output_size &&
           (axis.stride == 1 || axis.size == 1);
  });
}

inline bool wants_parameters(const Problem& problem) {
  return problem.grad_weight.data || problem.grad_base.data || problem.grad_bias.data;
}

// Computes what it can, and removes those gradients from the task.
inline void try_column_backward(const Queue& queue, Task<float>& remaining) {
  if (remaining.outputs > kFewOutputs) return;
  Task<float> task = remaining;
  if (!is_pointwise(task)) task.grad_x.data = nullptr;
  const bool histograms = wants_parameters(task);
  if (!histograms && !task.grad_x.data) return;

  int64_t threads = kThreads;
  const auto bytes = [&] {
    const int64_t bins = task.outputs * (task.staged_rows() + 1) * threads;
    return (task.grad_x.data ? column_table_bytes(task) : 0) + (histograms ? bins * 4 : 0);
  };
  while (threads > 2 * kWarp && bytes() > queue.shared_limit) threads /= 2;
  if (bytes() > queue.shared_limit) return;

  const bool along_rows = runs_along_rows(task.x, task.size, task.channels());
  ColumnsPlan plan = plan_strips(task.groups * task.edges, along_rows ? 1 : kWarp);
  // A thread should have rows enough to outweigh clearing and adding up its histogram.
  const int64_t fewest_rows = threads / plan.width * std::max(8, task.staged_rows() / 4);
  const int64_t resident = resident_blocks(queue, bytes(), 2 * kThreads / threads);
  int64_t shares = within(resident / plan.strips, 1, ceil_div(task.rows, fewest_rows));
  if (histograms) shares = std::min(shares, affordable_copies(queue, task));
  plan.share = ceil_div(task.rows, shares);
  shares = ceil_div(task.rows, plan.share);

  const Parts parts =
      histograms && shares > 1 ? divert_parameter_gradients(queue, shares, task) : Parts{};
  plan.part_size = parts.size();
  const bool plain = is_plain(task) && task.outputs == 1;
  launch(queue, plain ? column_backward<true> : column_backward<false>,
         {plan.strips * shares, threads, bytes()}, task, plan);
  finish<float>(queue, parts);
  if (task.grad_x.data) remaining.grad_x.data = nullptr;
  remaining.grad_weight.data = remaining.grad_base.data = remaining.grad_bias.data = nullptr;
}

}  // namespace kasam::cuda
