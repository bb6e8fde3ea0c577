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
constexpr int kMaxChunkBits = 11;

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
      for (int pair = threadIdx.x; pair < count / 2; pair += kThreads) {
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

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 1)
    sorted_runs(const __grid_constant__ Task<T> task, const __grid_constant__ RunsPlan plan) {
  // A slot is a basis of the window, or after those the base term, and last the bias.
  const int base_slot = task.order + 1, bias_slot = task.order + 2, chunk = 1 << plan.chunk_bits;
  T* factors = shared_as<T>();               // [slot][chunk], without the bias
  T* carries = factors + bias_slot * chunk;  // [slot][kRunOutputs][kThreads]
  unsigned* keys = reinterpret_cast<unsigned*>(carries + (bias_slot + 1) * kRunOutputs * kThreads);
  const auto carry = [&](int slot, int j, int thread) -> T& {
    return carries[(slot * kRunOutputs + j) * kThreads + thread];
  };
  const auto cell_of = [&](unsigned key) { return int(key >> plan.chunk_bits) - task.margin(); };

  unsigned share = blockIdx.x;
  const unsigned edge_index = peel(share, unsigned(task.edges));
  const int64_t first_output = peel(share, unsigned(plan.spans)) * plan.span;
  const int64_t group = peel(share, unsigned(task.groups));
  const int outputs = int(least(plan.span, task.outputs - first_output));
  const int64_t channel = group * task.inputs + edge_index / unsigned(task.taps);
  const int team = threadIdx.x / plan.lanes, lane = threadIdx.x % plan.lanes;

  const auto region = [&](const Table& table) -> T* {
    if (!table.data) return nullptr;
    return static_cast<T*>(table.data) + share * plan.part_size +
           offset_of(table, unravel(edge_index, task.kernel, task.spatial),
                     group * task.outputs + first_output, task.spatial);
  };
  T* const grad_weight = region(task.grad_weight);
  T* const grad_base = region(task.grad_base);
  T* const grad_bias = edge_index == 0 ? region(task.grad_bias) : nullptr;
  for (int output = lane; plan.starts_sums && output < outputs; output += plan.lanes) {
    for (int64_t row = team; grad_weight && row < task.num_basis; row += kThreads / plan.lanes) {
      grad_weight[row * task.grad_weight.basis + output * task.grad_weight.output] = 0;
    }
    if (grad_base && team == 0) grad_base[output * task.grad_base.output] = 0;
    if (grad_bias && team == 0) grad_bias[output * task.grad_bias.output] = 0;
  }
  if (!grad_weight && !grad_base && !grad_bias) return;

  const int64_t end_row = least((share + 1) * plan.share, task.rows);
  for (int64_t first_row = share * plan.share; first_row < end_row; first_row += chunk) {
    const int count = int(least<int64_t>(chunk, end_row - first_row));
    const int length = (count * plan.lanes + kThreads - 1) / kThreads;
    const int teams = (count + length - 1) / length;
    const auto last_cell = [&](int of) {
      return cell_of(keys[least((of + 1) * length, count) - 1]);
    };

    for (int index = 0; index < (grad_weight ? task.num_levels : 1); ++index) {
      const Level level = task.levels[index];
      const int padded = 1 << ceil_log2(count);
      KASAM_ROLLED
      for (int r = threadIdx.x; r < padded; r += kThreads) {
        keys[r] = ~0u;
        if (r >= count) continue;
        const Input<T> input =
            read_input(task, unravel(first_row + r, task.output_size, task.spatial),
                       unravel(edge_index, task.kernel, task.spatial), channel);
        const Located<T> place = locate_value(task, index, channel, input.x);
        const Window<T> window = bases<0>(task, place, input.scale);
        keys[r] = unsigned(place.cell + task.margin()) << plan.chunk_bits | r;
        KASAM_UNROLL
        for (int j = 0; j < kMaxWindow; ++j) {
          if (j <= task.order) factors[j * chunk + r] = input.present ? window.value[j] : 0;
        }
        factors[base_slot * chunk + r] = grad_base ? input.scale * silu<0>(task, input.x) : 0;
      }
      sort_keys(keys, padded);

      for (int tile = 0; tile < outputs; tile += kRunOutputs * plan.lanes) {
        const auto output = [&](int j) { return tile + lane + j * plan.lanes; };
        const auto add = [&](T* target, int64_t stride, const T* values) {
          KASAM_UNROLL
          for (int j = 0; j < kRunOutputs; ++j) {
            if (output(j) < outputs) atomicAdd(target + output(j) * stride, values[j]);
          }
        };
        const auto add_basis = [&](int basis, const T* values) {
          const int row = weight_row(task, level, basis);
          if (row < 0 || !grad_weight) return;
          add(grad_weight + row * task.grad_weight.basis, task.grad_weight.output, values);
        };

        if (team < teams) {
          T window[kMaxWindow][kRunOutputs] = {}, base[kRunOutputs] = {}, bias[kRunOutputs] = {};
          const int end = least((team + 1) * length, count);
          const int64_t origin = first_row * plan.row_pitch +
                                 (group * plan.group_pitch + first_output) * task.y.channel;
          int cell = cell_of(keys[team * length]);
          KASAM_ROLLED
          for (int position = team * length; position < end; position += kRunLookahead) {
            unsigned ahead[kRunLookahead];
            T upstream[kRunLookahead][kRunOutputs];
            with_elements<T>(task.y, [&](const auto* data) {
              KASAM_UNROLL
              for (int a = 0; a < kRunLookahead; ++a) {
                // Past the end of the list or of the outputs, the last is read again and unused.
                ahead[a] = keys[least(position + a, end - 1)];
                const auto* row = data + origin + (ahead[a] & (chunk - 1)) * plan.row_pitch;
                KASAM_UNROLL
                for (int j = 0; j < kRunOutputs; ++j) {
                  upstream[a][j] = T(row[least(output(j), outputs - 1) * task.y.channel]);
                }
              }
            });
            KASAM_UNROLL
            for (int a = 0; a < kRunLookahead; ++a) {
              if (position + a >= end) break;
              const int r = ahead[a] & (chunk - 1), reached = cell_of(ahead[a]);
              KASAM_ROLLED
              for (const int stop = least(reached, cell + task.order + 1); cell < stop; ++cell) {
                add_basis(cell, window[0]);
                KASAM_UNROLL
                for (int s = 0; s < kMaxWindow; ++s) {
                  KASAM_UNROLL
                  for (int j = 0; j < kRunOutputs; ++j) {
                    window[s][j] = s + 1 < kMaxWindow ? window[(s + 1) % kMaxWindow][j] : 0;
                  }
                }
              }
              cell = reached;
              KASAM_UNROLL
              for (int s = 0; s < kMaxWindow; ++s) {
                if (s > task.order) break;
                const T factor = factors[s * chunk + r];
                KASAM_UNROLL
                for (int j = 0; j < kRunOutputs; ++j) window[s][j] += factor * upstream[a][j];
              }
              const T activation = factors[base_slot * chunk + r];
              KASAM_UNROLL
              for (int j = 0; j < kRunOutputs; ++j) {
                base[j] += activation * upstream[a][j];
                bias[j] += upstream[a][j];
              }
            }
          }
          KASAM_UNROLL
          for (int j = 0; j < kRunOutputs; ++j) {
            KASAM_UNROLL
            for (int s = 0; s < kMaxWindow; ++s) {
              if (s <= task.order) carry(s, j, threadIdx.x) = window[s][j];
            }
            carry(base_slot, j, threadIdx.x) = base[j];
            carry(bias_slot, j, threadIdx.x) = bias[j];
          }
        }

        // The teams' last windows overlap. The first team to reach a row adds them all up for it.
        // A periodic spline's rows come round again, each time after a barrier.
        const bool periodic = task.extrapolation == Extrapolation::kPeriodic;
        for (int lap = 0; lap <= (periodic ? (level.cells - 1 + task.order) / level.cells : 0);
             ++lap) {
          __syncthreads();
          KASAM_ROLLED
          for (int slot = 0; team < teams && slot <= bias_slot; ++slot) {
            const bool is_basis = slot < base_slot;
            const int basis = last_cell(team) + slot;
            const bool owns =
                is_basis ? (team == 0 || basis > last_cell(team - 1) + task.order) &&
                               (!periodic || basis / level.cells == lap)
                         : team == (slot == base_slot ? 0 : teams - 1) && index == 0 && lap == 0;
            if (!owns) continue;
            T sums[kRunOutputs] = {};
            KASAM_ROLLED
            for (int other = is_basis ? team : 0; other < teams; ++other) {
              const int from = is_basis ? basis - last_cell(other) : slot;
              if (from < 0) break;
              KASAM_UNROLL
              for (int j = 0; j < kRunOutputs; ++j) {
                sums[j] += carry(from, j, other * plan.lanes + lane);
              }
            }
            if (is_basis) {
              add_basis(basis, sums);
            } else if (T* target = slot == base_slot ? grad_base : grad_bias) {
              add(target, (slot == base_slot ? task.grad_base : task.grad_bias).output, sums);
            }
          }
        }
        __syncthreads();
      }
    }
  }
}

template <class T>
RunsPlan plan_sorted_runs(const Queue& queue, const Task<T>& task) {
  RunsPlan plan = {};
  const auto bytes = [&] {
    const int64_t chunk = int64_t{1} << plan.chunk_bits, slots = task.order + 2;
    return (slots * chunk + (slots + 1) * kRunOutputs * kThreads) * int64_t(sizeof(T)) + chunk * 4;
  };
  plan.chunk_bits =
      std::min({kMaxChunkBits, ceil_log2(task.rows), 32 - ceil_log2(task.staged_rows())});
  while (plan.chunk_bits > 0 && bytes() > queue.shared_limit) --plan.chunk_bits;
  plan.lanes = int(std::min<int64_t>(ceil_pow2(ceil_div(task.outputs, kRunOutputs)), kWarp));

  // Blocks for the rows need copies of the result, and blocks for the outputs repeat the sort.
  // Several waves of blocks keep the last, partial one short.
  const int64_t wanted = 4 * resident_blocks(queue, bytes(), sizeof(T) == 4 ? 2 : 1);
  const int64_t columns = task.edges * task.groups, chunk = int64_t{1} << plan.chunk_bits;
  const int64_t shares = within(ceil_div(wanted, columns), 1, affordable_copies(queue, task));
  plan.share = ceil_div(ceil_div(task.rows, chunk), shares) * chunk;
  plan.shares = ceil_div(task.rows, plan.share);
  const int64_t tile = kRunOutputs * plan.lanes, tiles = ceil_div(task.outputs, tile);
  plan.span = within(ceil_div(tiles, ceil_div(wanted, columns * plan.shares)), 1, 1 << 16) * tile;
  plan.spans = ceil_div(task.outputs, plan.span);
  plan.shape = {columns * plan.spans * plan.shares, kThreads, bytes()};
  plan.starts_sums = true;
  return plan;
}

}  // namespace kasam::cuda
