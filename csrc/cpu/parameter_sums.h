// Where the backward kernels sum the parameters' gradients, without atomics.
//
// Tasks that split the features write apart. Tasks that split the rows each get their own copy of
// the sums, and the copies are added in a fixed order, so results do not depend on timing.
#pragma once

#include "entries.h"

namespace kasam::cpu {
namespace {

template <class Body>
void for_pieces(int64_t size, int threads, Body body) {
  const int64_t pieces = ceil_div(size, 1 << 14);
  if (pieces == 0) return;
  parallel_tasks(pieces, threads,
                 [&](int64_t index) { body(Range{0, size}.part(index, pieces, 16)); });
}

inline void clear_dense(const View& view, int64_t size, int threads) {
  with_data(view, [&](auto* data) {
    for_pieces(size, threads, [&](Range piece) {
      std::memset(static_cast<void*>(data + piece.begin), 0, piece.size() * sizeof *data);
    });
  });
}

// The copies of one dense gradient. The first is the gradient itself if that holds Real.
class PartialSums {
 public:
  PartialSums(Scratch& scratch, const Table& result, int64_t size, int64_t copies)
      : result_(result),
        size_(result.data ? size : 0),
        in_place_(result.dtype == kRealType),
        copies_(copies),
        spare_(scratch.take<Real>((copies - in_place_) * size_)) {}

  Table operator[](int64_t copy) const {
    Table table = result_;
    if (size_) table.data = data(copy), table.dtype = kRealType;
    return table;
  }

  void clear(int threads) const {
    for (int64_t copy = 0; copy < copies_; ++copy) clear_dense((*this)[copy], size_, threads);
  }

  void finish(int threads) const {
    if (copies_ == 1 && in_place_) return;
    for_pieces(size_, threads, [&](Range piece) {
      Real* total = data(0) + piece.begin;
      for (int64_t copy = 1; copy < copies_; ++copy) {
        add_to(total, data(copy) + piece.begin, piece.size());
      }
      if (!in_place_) write({result_, piece.begin, 0, 1}, {total, 0, 1}, 1, piece.size());
    });
  }

 private:
  Real* data(int64_t copy) const {
    return in_place_ && copy == 0 ? static_cast<Real*>(result_.data)
                                  : spare_ + (copy - in_place_) * size_;
  }

  Table result_;
  int64_t size_;
  bool in_place_;
  int64_t copies_;
  Real* spare_;
};

inline int64_t base_size(const Problem& problem) {
  return problem.groups * problem.outputs * problem.inputs * kernel_taps(problem);
}

// How many copies of the parameters' gradients memory allows: about the size of x in spares.
inline int64_t most_row_parts(const Problem& problem) {
  const int64_t size = base_size(problem) * ((problem.grad_weight.data ? problem.num_basis : 0) +
                                             (problem.grad_base.data ? 1 : 0));
  const int64_t inputs = all_inputs(problem).rows() * problem.groups * problem.inputs;
  return 1 + std::max<int64_t>(inputs / 2, 1 << 18) / std::max<int64_t>(1, size);
}

// Sums `rows` of the upstream gradient for some channels into `to`.
inline void sum_bias_gradient(const Problem& problem, Range rows, Range channels, const Table& to) {
  constexpr int64_t kRows = 256;
  const Lattice positions = all_outputs(problem);
  const int64_t count = channels.size(), width = round_up(count, kLanes);
  Scratch scratch;
  double* totals = scratch.take<double>(width);
  std::fill_n(totals, width, 0.0);
  if (problem.y.channel <= 1 && count >= kLanes) {
    const Tile block{scratch.take<Real>(kRows * width), width, 1};
    if (count < width) fill(block.data, std::min(kRows, rows.size()) * width);
    for_blocks(rows, kRows / 4, [&](Range part) {
      positions.read(block, problem.y, part, channels);
      for (int64_t at = 0; at < width; at += kLanes) {
        Vec sum = {};
        for (int64_t row = 0; row < part.size(); ++row) sum += load(&block(row, at));
        for (int lane = 0; lane < kLanes; ++lane) totals[at + lane] += sum[lane];
      }
    });
  } else {
    const Columns block(scratch, count, kRows);
    for_blocks(rows, kRows, [&](Range part) {
      block.read(problem.y, positions, part, channels);
      for (int64_t at = 0; at < count; ++at) {
        Vec sum = {};
        for (int64_t row = 0; row < part.size(); row += kLanes) sum += load(block[at] + row);
        totals[at] += sum_lanes(sum);
      }
    });
  }
  std::copy_n(totals, count, static_cast<Real*>(to.data) + channels.begin);
}

// What the tasks get to sum into.
enum class Sums {
  kUninitialised,  // they assign every sum themselves
  kZeroed,
  kAllButWeight,  // zeroed; the weight's gradient is their own affair
};

// Runs task(index, row part, weight sums, base sums) for each of `tasks` in each of `row_parts`,
// with the bias gradient alongside, and then totals the parts.
template <class Task>
void run_backward(const Problem& problem, int threads, int64_t tasks, int64_t row_parts, Sums sums,
                  Task task) {
  constexpr int64_t kBiasChannels = 256;
  const int64_t channels = problem.groups * problem.outputs;
  Scratch scratch;
  const PartialSums weight(scratch, sums == Sums::kAllButWeight ? Table{} : problem.grad_weight,
                           base_size(problem) * problem.num_basis, row_parts);
  const PartialSums base(scratch, problem.grad_base, base_size(problem), row_parts);
  const PartialSums bias(scratch, problem.grad_bias, channels, row_parts);
  if (sums != Sums::kUninitialised) weight.clear(threads), base.clear(threads);
  const int64_t bias_tasks = problem.grad_bias.data ? ceil_div(channels, kBiasChannels) : 0;
  if (!problem.grad_x.data && !problem.grad_weight.data && !problem.grad_base.data) tasks = 0;

  parallel_tasks((tasks + bias_tasks) * row_parts, threads, [&](int64_t number) {
    const int64_t index = number / row_parts, part = number % row_parts;
    if (index < tasks) return task(index, part, weight[part], base[part]);
    sum_bias_gradient(problem, Range{0, all_outputs(problem).rows()}.part(part, row_parts),
                      Range{0, channels}.part(index - tasks, bias_tasks, 16), bias[part]);
  });
  weight.finish(threads), base.finish(threads), bias.finish(threads);
}

}  // namespace
}  // namespace kasam::cpu
