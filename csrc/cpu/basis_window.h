// The kernel of `spline_basis`: each value's first index and its order + 1 bases.
#pragma once

#include "entries.h"

namespace kasam::cpu {
namespace {

// Writes one feature's first indices, and its bases with each row's together. That spills up to
// three Reals past a row's bases, so the next feature has to come later.
template <int Taps>
void write_windows(const Problem& problem, const Entries& entries, int64_t feature, int64_t rows,
                   int64_t* first, Tile out) {
  const Level& level = problem.levels[0];
  const int32_t reach = reach_of(problem, level).first;
  const int32_t* cells = entries.cells + feature * kLanes;
  const Real* values = entries.values + feature * Taps * kLanes;
  for (int64_t row = 0; row < rows;
       row += kLanes, cells += entries.cells_stride, values += entries.values_stride) {
    // Beyond the range the window stays at the end of the grid while the bases slide out.
    const Indices cell = load<Indices>(cells) + reach;
    const Indices start = clamp(cell, Indices{}, level.cells - 1 + Indices{});
    const Vec slide = __builtin_convertvector(start - cell, Vec);
    Vec bases[8] = {};
    KASAM_UNROLL
    for (int tap = 0; tap < Taps; ++tap) {
      KASAM_UNROLL
      for (int source = 0; source < Taps; ++source) {
        bases[tap] = slide == Real(source - tap) ? load(values + source * kLanes) : bases[tap];
      }
    }
    KASAM_UNROLL
    for (int tap = (Taps - 1) / 4 * 4; tap >= 0; tap -= 4) {
      for_quads(bases + tap,
                [&](int lane, Quad quad) KASAM_LAMBDA { store(&out(row + lane, tap), quad); });
    }
    for (int64_t lane = 0, lanes = std::min<int64_t>(kLanes, rows - row); lane < lanes; ++lane) {
      first[(row + lane) * problem.inputs] = start[lane];
    }
  }
}

// `first` and `values` are dense, in the order of x [samples, inputs].
inline void basis_window(const Problem& problem, int64_t* first, View values) {
  const int64_t block_features = std::min<int64_t>(16, problem.inputs),
                block_rows = 1024 / block_features / kLanes * kLanes;
  const Lattice pixels = all_inputs(problem);
  const int64_t taps = problem.order + 1, count = problem.samples * problem.inputs;
  const int64_t tasks = ceil_div(problem.samples, block_rows);
  prefer_huge_pages(values, count * taps);
  parallel_tasks(tasks, threads_for(8.0 * double(count)), [&](int64_t task) {
    const Range rows = Range{0, problem.samples}.part(task, tasks, kLanes);
    Scratch scratch;
    const Columns x(scratch, block_features, block_rows);
    const Entries entries(scratch, problem, block_features, block_rows, problem.derivative, false,
                          false);
    const int64_t pitch = block_features * taps + (block_features > 1 ? 4 : 0);
    const Tile block{scratch.take<Real>(block_rows * pitch + 4), pitch, 1};
    for_blocks({0, problem.inputs}, block_features, [&](Range features) {
      x.read(problem.x, pixels, rows, features);
      entries.locate(problem, features, x.tile(), {}, rows.size());
      for (int64_t at = 0; at < features.size(); ++at) {
        with_constant<1, kMaxOrder + 1>(int(taps), [&](auto size) {
          write_windows<size()>(problem, entries, at, rows.size(),
                                first + rows.begin * problem.inputs + features.begin + at,
                                block.at(0, at * taps));
        });
      }
      const int64_t stride = problem.inputs * taps;
      write({values, rows.begin * stride + features.begin * taps, stride, 1}, block, rows.size(),
            features.size() * taps);
    });
  });
}

}  // namespace
}  // namespace kasam::cpu
