// The kernel of `spline_basis`: each value's first index and its order + 1 bases.
#pragma once

#include "entries.h"

namespace kasam::cpu {
namespace {

// `first` and `values` are dense, in the order of x [samples, inputs].
inline void basis_window(const Problem& problem, int64_t* first, View values) {
  const int64_t block_features = std::min<int64_t>(16, problem.inputs),
                block_rows = 2048 / block_features / kLanes * kLanes;
  const Lattice pixels = all_inputs(problem);
  const Level& level = problem.levels[0];
  const int64_t taps = problem.order + 1, reach = reach_of(problem, level).first;
  const int64_t tasks = ceil_div(problem.samples, block_rows);
  const int threads = threads_for(12.0 * double(problem.samples * problem.inputs));
  parallel_tasks(tasks, threads, [&](int64_t task) {
    const Range rows = Range{0, problem.samples}.part(task, tasks, kLanes);
    Scratch scratch;
    const Columns x(scratch, block_features, block_rows);
    const Entries entries(scratch, problem, block_features, block_rows, problem.derivative, false,
                          false);
    Real* block = scratch.take<Real>(block_rows * block_features * taps);
    for_blocks({0, problem.inputs}, block_features, [&](Range features) {
      x.read(problem.x, pixels, rows, features);
      entries.locate(problem, features, x.tile(), {}, rows.size());
      Real* out = block;
      for (int64_t row = 0; row < rows.size(); ++row) {
        const Real* bases = entries.values + row / kLanes * entries.values_stride + row % kLanes;
        int64_t* indices = first + (rows.begin + row) * problem.inputs + features.begin;
        for (int64_t at = 0; at < features.size(); ++at, bases += taps * kLanes) {
          // Beyond the range the window stays at the end of the grid while the bases slide out.
          const int64_t cell = entries.cell(row, at) + reach;
          indices[at] = std::clamp<int64_t>(cell, 0, level.cells - 1);
          for (int64_t tap = 0, source = indices[at] - cell; tap < taps; ++tap, ++source) {
            const bool present = uint64_t(source) < uint64_t(taps);
            *out++ = bases[(present ? source : 0) * kLanes] * Real(present);
          }
        }
      }
      const int64_t width = features.size() * taps, stride = problem.inputs * taps;
      write({values, rows.begin * stride + features.begin * taps, stride, 1}, {block, width, 1},
            rows.size(), width);
    });
  });
}

}  // namespace
}  // namespace kasam::cpu
