// Moves a window of one level's weight rows to and from a tile.
//
// A window may pass the ends of the level: there a fading spline's rows are zero and a periodic
// one's start again. So in a tile, the order + 1 rows of any cell lie together.
#pragma once

#include "matrix.h"

namespace kasam::cpu {
namespace {

// Calls stored(row in the window, row of the weight, count, seen before) and absent(row, count).
template <class Stored, class Absent>
KASAM_INLINE void for_window_pieces(const Problem& problem, const Level& level, Range window,
                                    Stored stored, Absent absent) {
  if (problem.extrapolation == Extrapolation::kPeriodic) {
    for (int64_t at = window.begin; at < window.end;) {
      const int64_t row = at < level.num_basis ? at : at % level.num_basis;
      const int64_t count = std::min(window.end - at, level.num_basis - row);
      stored(at - window.begin, level.first_row + row, count, at >= level.num_basis);
      at += count;
    }
    return;
  }
  const int64_t begin = std::clamp<int64_t>(0, window.begin, window.end);
  const int64_t end = std::clamp<int64_t>(level.num_basis, begin, window.end);
  if (begin > window.begin) absent(0, begin - window.begin);
  if (end > begin) stored(begin - window.begin, level.first_row + begin, end - begin, false);
  if (window.end > end) absent(end - window.begin, window.end - end);
}

// `offset` is that of the feature's first row and the first column in `weight`.
KASAM_INLINE void read_window(Tile to, const Problem& problem, const Level& level, Range window,
                              int64_t offset, int64_t columns) {
  const Table& weight = problem.weight;
  for_window_pieces(
      problem, level, window,
      [&](int64_t at, int64_t row, int64_t count, bool) KASAM_LAMBDA {
        const Region from{weight, offset + row * weight.basis, weight.basis, weight.output};
        read_small(to.at(at, 0), from, count, columns);
      },
      [&](int64_t at, int64_t count) KASAM_LAMBDA { clear(to.at(at, 0), count, columns); });
}

KASAM_INLINE void write_window(const Table& to, Tile from, const Problem& problem,
                               const Level& level, Range window, int64_t offset, int64_t columns,
                               Write how) {
  for_window_pieces(
      problem, level, window,
      [&](int64_t at, int64_t row, int64_t count, bool seen) KASAM_LAMBDA {
        const Region region{to, offset + row * to.basis, to.basis, to.output};
        write(region, from.at(at, 0), count, columns, seen ? Write::kAdd : how);
      },
      [](int64_t, int64_t) {});
}

}  // namespace
}  // namespace kasam::cpu
