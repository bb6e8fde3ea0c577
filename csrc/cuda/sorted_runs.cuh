// The parameters' gradients for any problem.
//
// A block has one edge. It sorts a chunk of rows by cell, and teams of threads walk equal shares of
// the sorted list, however crowded the cells are. A team keeps the current cell's rows of the
// gradient in registers, and adds a row to global memory only when the walk has left it behind.
//
// Those additions are atomics only because an atomic does not wait for memory. Between two
// barriers no address has more than one writer, so the order of every sum is fixed.
#pragma once

#include "partial_sums.cuh"
#include "spline.cuh"

namespace kasam::cuda {

constexpr int kRunOutputs = 4;    // for each thread
constexpr int kRunLookahead = 4;  // rows whose upstream gradients are in flight together
constexpr int kQuad = 4;
template <class T>
constexpr int kRunThreads = sizeof(T) == 4 ? 512 : 256;  // fill a multiprocessor's registers

struct RunsPlan {
  Shape shape;
  int chunk_bits;         // a sort key is the cell, and then this many bits of the row
  int lanes;              // threads in a team
  int64_t span, spans;    // outputs of a block, and blocks along the outputs
  int64_t share, shares;  // likewise for the rows
  int64_t part_size;
  int64_t row_pitch, group_pitch;  // of the upstream gradient
  bool starts_sums;                // false to add to what an earlier launch left
};

// A bitonic sort. The keys are distinct, so there is only one result.
KASAM_DEVICE void sort_keys(unsigned* keys, int count) {
  for (int run = 2; run <= count; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
        const int left = 2 * pair - (pair & (gap - 1));
        const unsigned first = keys[left], second = keys[left + gap];
        if ((first > second) == !(left & run)) {
          keys[left] = second;
          keys[left + gap] = first;
        }
      }
    }
  }
  __syncthreads();
}

// The first bases of a window, which are all of them up to a cubic. One load reads the four.
template <class T>
struct alignas(16) Quad {
  T value[kQuad];
};

// A slot is a basis of the window, or after those the base term, and last the bias.
KASAM_INLINE int window_slots(int order) { return order < kQuad ? kQuad : kMaxWindow; }

template <class T>
class RunsBlock {
 public:
  KASAM_DEVICE RunsBlock(const Task<T>& task, const RunsPlan& plan) : task(task), plan(plan) {
    share = blockIdx.x;
    edge_index = peel(share, unsigned(task.edges));
    first_output = peel(share, unsigned(plan.spans)) * plan.span;
    group = peel(share, unsigned(task.groups));
    outputs = int(least(plan.span, task.outputs - first_output));
    team = threadIdx.x / plan.lanes;
    lane = threadIdx.x % plan.lanes;
  }

  KASAM_DEVICE void run() {
    if (!task.grad_weight.data && !task.grad_base.data && edge_index > 0) return;
    if (plan.starts_sums) clear();
    const int64_t end = least((share + 1) * plan.share, task.rows);
    for (first_row = share * plan.share; first_row < end; first_row += chunk()) {
      count = int(least<int64_t>(chunk(), end - first_row));
      length = (count * plan.lanes + blockDim.x - 1) / blockDim.x;
      teams = (count + length - 1) / length;
      for (int level = 0; level < (task.grad_weight.data ? task.num_levels : 1); ++level) {
        sort_rows(level);
        for (int tile = 0; tile < outputs; tile += kRunOutputs * plan.lanes) {
          if (team < teams) walk(task.levels[level], tile + lane);
          merge_carries(level, tile + lane);
        }
      }
    }
  }

 private:
  const Task<T>& task;
  const RunsPlan& plan;
  unsigned share, edge_index, group;
  int64_t first_output, first_row;
  int outputs, team, lane;
  int count, length, teams;  // rows in the chunk, rows of a team, and teams that have any

  KASAM_DEVICE int chunk() const { return 1 << plan.chunk_bits; }
  KASAM_DEVICE int base_slot() const { return window_slots(task.order); }
  KASAM_DEVICE int bias_slot() const { return base_slot() + 1; }

  // Shared memory holds each row's factors, then what each thread carries, then the keys.
  KASAM_DEVICE Quad<T>& quad(int row) const { return shared_as<Quad<T>>()[row]; }
  KASAM_DEVICE T& factor(int slot, int row) const { return shared_as<T>()[slot * chunk() + row]; }
  KASAM_DEVICE T& carry(int slot, int j, int thread) const {
    return factor(bias_slot(), (slot * kRunOutputs + j) * blockDim.x + thread);
  }
  KASAM_DEVICE unsigned* keys() const {
    return reinterpret_cast<unsigned*>(&carry(bias_slot() + 1, 0, 0));
  }

  KASAM_DEVICE int cell_of(unsigned key) const {
    return int(key >> plan.chunk_bits) - task.margin();
  }
  KASAM_DEVICE int last_cell(int of_team) const {
    return cell_of(keys()[least((of_team + 1) * length, count) - 1]);
  }

  // This edge's sums for one of the block's outputs; null if they are not wanted.
  KASAM_DEVICE T* sums_of(const Table& result, int output) const {
    if (!result.data || (&result == &task.grad_bias && edge_index > 0)) return nullptr;
    return static_cast<T*>(result.data) + share * plan.part_size +
           offset_of(result, unravel(edge_index, task.kernel, task.spatial),
                     group * task.outputs + first_output + output, task.spatial);
  }

  // A thread's outputs start at `output` and lie `lanes` apart.
  KASAM_DEVICE void add(T* sums, int64_t stride, int output, const T* values) const {
    KASAM_UNROLL
    for (int j = 0; j < kRunOutputs; ++j, sums += plan.lanes * stride) {
      if (output + j * plan.lanes < outputs) atomicAdd(sums, values[j]);
    }
  }

  KASAM_DEVICE void clear() const {
    KASAM_ROLLED
    for (int which = 0; which < 3; ++which) {
      const Table& result = which == 0   ? task.grad_weight
                            : which == 1 ? task.grad_base
                                         : task.grad_bias;
      T* sums = sums_of(result, 0);
      const int64_t rows = !sums ? 0 : which == 0 ? task.num_basis : 1;
      for (int64_t row = team; row < rows; row += blockDim.x / plan.lanes) {
        KASAM_ROLLED
        for (int output = lane; output < outputs; output += plan.lanes) {
          sums[row * result.basis + output * result.output] = 0;
        }
      }
    }
  }

  KASAM_DEVICE void sort_rows(int level) const {
    const Point edge = unravel(edge_index, task.kernel, task.spatial);
    const int64_t channel = group * task.inputs + edge.outer;
    const int padded = 1 << ceil_log2(count);
    KASAM_ROLLED
    for (int r = threadIdx.x; r < padded; r += blockDim.x) {
      keys()[r] = ~0u;
      if (r >= count) continue;
      // Padding has a scale of zero.
      const Input<T> input =
          read_input(task, unravel(first_row + r, task.output_size, task.spatial), edge, channel);
      const Located<T> place = locate_value(task, level, channel, input.x);
      const Window<T> window = bases<0>(task, place, input.scale);
      keys()[r] = unsigned(place.cell + task.margin()) << plan.chunk_bits | r;
      quad(r) = {{window.value[0], window.value[1], window.value[2], window.value[3]}};
      KASAM_UNROLL
      for (int slot = kQuad; slot < kMaxWindow; ++slot) {
        if (task.order >= kQuad) factor(slot, r) = window.value[slot];
      }
      factor(base_slot(), r) = task.grad_base.data ? input.scale * silu<0>(task, input.x) : 0;
    }
    sort_keys(keys(), padded);
  }

  // Adds the rows of the gradient that the team's share leaves behind, and carries the rest.
  KASAM_DEVICE void walk(const Level level, int output) const {
    T* const sums = sums_of(task.grad_weight, output);
    const unsigned wanted_rows = sums ? level.num_basis : 0;
    const unsigned* const sorted = keys();
    const T* const activations = &factor(base_slot(), 0);
    const int64_t origin =
        first_row * plan.row_pitch + (group * plan.group_pitch + first_output) * task.y.channel;
    // Past the end of the outputs, or of the share, the last is read again and not used.
    unsigned columns[kRunOutputs];
    KASAM_UNROLL
    for (int j = 0; j < kRunOutputs; ++j) {
      columns[j] = least(output + j * plan.lanes, outputs - 1) * unsigned(task.y.channel);
    }

    T window[kMaxWindow + 1][kRunOutputs] = {}, base[kRunOutputs] = {}, bias[kRunOutputs] = {};
    const auto accumulate = [](T* totals, T factor, const T* upstream) {
      KASAM_UNROLL
      for (int j = 0; j < kRunOutputs; ++j) totals[j] += factor * upstream[j];
    };
    const int end = least((team + 1) * length, count);
    int cell = cell_of(sorted[team * length]);
    KASAM_ROLLED
    for (int position = team * length; position < end; position += kRunLookahead) {
      unsigned ahead[kRunLookahead];
      T upstream[kRunLookahead][kRunOutputs];
      with_elements<T>(task.y, [&](const auto* data) {
        KASAM_UNROLL
        for (int a = 0; a < kRunLookahead; ++a) {
          ahead[a] = sorted[least(position + a, end - 1)];
          const auto* row = data + origin + (ahead[a] & (chunk() - 1)) * plan.row_pitch;
          KASAM_UNROLL
          for (int j = 0; j < kRunOutputs; ++j) upstream[a][j] = T(row[columns[j]]);
        }
      });
      KASAM_UNROLL
      for (int a = 0; a < kRunLookahead; ++a) {
        if (position + a >= end) break;
        const int r = ahead[a] & (chunk() - 1), reached = cell_of(ahead[a]);
        KASAM_ROLLED
        for (const int stop = least(reached, cell + task.order + 1); cell < stop; ++cell) {
          // Only carries reach past the last cell, where a periodic spline wraps.
          if (unsigned(cell) < wanted_rows) {
            add(sums + (level.first_row + cell) * task.grad_weight.basis, task.grad_weight.output,
                output, window[0]);
          }
          KASAM_UNROLL
          for (int index = 0; index < kMaxWindow * kRunOutputs; ++index) {
            const int slot = index / kRunOutputs, j = index % kRunOutputs;
            window[slot][j] = window[slot + 1][j];
          }
        }
        cell = reached;
        const Quad<T> first = quad(r);
        KASAM_UNROLL
        for (int slot = 0; slot < kQuad; ++slot) {
          accumulate(window[slot], first.value[slot], upstream[a]);
        }
        if (task.order >= kQuad) {
          KASAM_UNROLL
          for (int slot = kQuad; slot < kMaxWindow; ++slot) {
            accumulate(window[slot], factor(slot, r), upstream[a]);
          }
        }
        accumulate(base, activations[r], upstream[a]);
        accumulate(bias, 1, upstream[a]);
      }
    }

    KASAM_UNROLL
    for (int j = 0; j < kRunOutputs; ++j) {
      KASAM_UNROLL
      for (int slot = 0; slot < kMaxWindow; ++slot) {
        if (slot <= task.order) carry(slot, j, threadIdx.x) = window[slot][j];
      }
      carry(base_slot(), j, threadIdx.x) = base[j];
      carry(bias_slot(), j, threadIdx.x) = bias[j];
    }
  }

  // Adds up the carries of the teams from `first` on, for as long as `slot_of` gives a slot.
  template <class SlotOf>
  KASAM_DEVICE void add_carries(const Table& result, int row, int output, int first,
                                SlotOf slot_of) const {
    T* sums = sums_of(result, output);
    if (!sums || row < 0) return;
    T totals[kRunOutputs] = {};
    KASAM_ROLLED
    for (int other = first, slot; other < teams && (slot = slot_of(other)) >= 0; ++other) {
      KASAM_UNROLL
      for (int j = 0; j < kRunOutputs; ++j) totals[j] += carry(slot, j, other * plan.lanes + lane);
    }
    add(sums + row * result.basis, result.output, output, totals);
  }

  // The teams' last windows overlap, and the first team to reach a row adds them all up for it. A
  // periodic spline's rows come round again, each time after a barrier.
  KASAM_DEVICE void merge_carries(int index, int output) const {
    const Level level = task.levels[index];
    const bool periodic = task.extrapolation == Extrapolation::kPeriodic;
    const int laps = periodic ? (level.cells - 1 + task.order) / level.cells + 1 : 1;
    for (int lap = 0; lap < laps; ++lap) {
      __syncthreads();
      if (team >= teams) continue;
      const int cell = last_cell(team);
      const int unclaimed = team == 0 ? cell : last_cell(team - 1) + task.order + 1;
      KASAM_ROLLED
      for (int basis = cell + task.order; basis >= cell && basis >= unclaimed; --basis) {
        if (periodic && basis / level.cells != lap) continue;
        add_carries(task.grad_weight, weight_row(task, level, basis), output, team,
                    [&](int other) { return basis - last_cell(other); });
      }
    }
    if (index == 0 && team == 0) {
      add_carries(task.grad_base, 0, output, 0, [&](int) { return base_slot(); });
    }
    if (index == 0 && team == teams - 1) {
      add_carries(task.grad_bias, 0, output, 0, [&](int) { return bias_slot(); });
    }
    __syncthreads();
  }
};

// The upstream gradient has evenly spaced rows, and a stride of 0 or 1 along a group's outputs.
template <class T>
__global__ void __launch_bounds__(kRunThreads<T>, 1)
    sorted_runs(const __grid_constant__ Task<T> task, const __grid_constant__ RunsPlan plan) {
  RunsBlock<T>(task, plan).run();
}

template <class T>
RunsPlan plan_sorted_runs(const Queue& queue, const Task<T>& task) {
  RunsPlan plan = {};
  // Every chunk adds to most of the K rows of the gradient, so a large K wants long chunks.
  plan.chunk_bits = std::min(
      {task.num_basis > 128 ? 12 : 11, ceil_log2(task.rows), 32 - ceil_log2(task.staged_rows())});
  const auto threads = [&] { return plan.chunk_bits > 11 ? kRunThreads<T> : kThreads; };
  const auto bytes = [&] {
    const int64_t chunk = int64_t{1} << plan.chunk_bits, slots = window_slots(task.order) + 1;
    return (slots * chunk + (slots + 1) * kRunOutputs * threads()) * int64_t(sizeof(T)) + chunk * 4;
  };
  while (plan.chunk_bits > 0 && bytes() > queue.shared_limit) --plan.chunk_bits;
  plan.lanes = int(std::min<int64_t>(ceil_pow2(ceil_div(task.outputs, kRunOutputs)), kWarp));

  // Blocks for the rows need copies of the result, and blocks for the outputs repeat the sort.
  // Several waves of blocks keep the last, partial one short.
  const int64_t wanted = 4 * resident_blocks(queue, bytes(), kRunThreads<T> / threads());
  const int64_t columns = task.edges * task.groups, chunk = int64_t{1} << plan.chunk_bits;
  const int64_t shares = within(ceil_div(wanted, columns), 1, affordable_copies(queue, task));
  plan.share = ceil_div(ceil_div(task.rows, chunk), shares) * chunk;
  plan.shares = ceil_div(task.rows, plan.share);
  const int64_t tile = kRunOutputs * plan.lanes, tiles = ceil_div(task.outputs, tile);
  plan.span = within(ceil_div(tiles, ceil_div(wanted, columns * plan.shares)), 1, 1 << 16) * tile;
  plan.spans = ceil_div(task.outputs, plan.span);
  plan.shape = {columns * plan.spans * plan.shares, threads(), bytes()};
  plan.starts_sums = true;
  return plan;
}

}  // namespace kasam::cuda
