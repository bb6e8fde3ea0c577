// The positions of a signal, and copies between them and tiles.
#pragma once

#include <array>

#include "matrix.h"

namespace kasam::cpu {
namespace {

using Box = std::array<Range, kAxes>;

struct Steps {
  int64_t first, step, count;
};

// A regular lattice of positions in some samples. Its rows count them, last axis fastest.
struct Lattice {
  Range samples;
  Steps axes[kAxes];

  int64_t rows() const { return samples.size() * axes[0].count * axes[1].count * axes[2].count; }

  // Calls body(row, offset, step, count) for stretches of `range` that are evenly spaced in
  // `signal`, with `row` counted from the start of the range.
  template <class Body>
  void for_stretches(const Signal& signal, Range range, Body body) const {
    int64_t counts[kAxes + 1], steps[kAxes + 1], origin = samples.begin * signal.sample;
    int depth = 0;
    for (int axis = kAxes - 1; axis >= -1; --axis) {
      const int64_t count = axis < 0 ? samples.size() : axes[axis].count;
      const int64_t step = axis < 0 ? signal.sample : axes[axis].step * signal.axis[axis];
      if (axis >= 0) origin += axes[axis].first * signal.axis[axis];
      if (count == 1) continue;
      if (depth > 0 && step == steps[depth - 1] * counts[depth - 1]) {
        counts[depth - 1] *= count;
      } else {
        counts[depth] = count, steps[depth++] = step;
      }
    }
    if (depth <= 1) {
      const int64_t step = depth ? steps[0] : 1;
      return body(0, origin + range.begin * step, step, range.size());
    }
    int64_t index[kAxes + 1], offset = origin, rest = range.begin;
    for (int level = 0; level < depth; rest /= counts[level++]) {
      index[level] = rest % counts[level], offset += index[level] * steps[level];
    }
    for (int64_t row = 0, count; row < range.size(); row += count) {
      count = std::min(range.size() - row, counts[0] - index[0]);
      body(row, offset, steps[0], count);
      for (int level = 0; level + 1 < depth; ++level) {
        offset += steps[level + 1] - std::exchange(index[level], 0) * steps[level];
        if (++index[level + 1] < counts[level + 1]) break;
      }
    }
  }

  void read(Tile to, const Signal& from, Range range, Range channels) const {
    for_matrices(from, range, channels, [&](int64_t row, auto source, int64_t count) KASAM_LAMBDA {
      copy_stretch(to.at(row, 0), source, count, channels.size());
    });
  }

  void write(const Signal& to, Tile from, Range range, Range channels) const {
    for_matrices(to, range, channels, [&](int64_t row, auto target, int64_t count) KASAM_LAMBDA {
      copy_stretch(target, from.at(row, 0), count, channels.size());
    });
  }

 private:
  template <class Body>
  KASAM_LAMBDA void for_matrices(const Signal& signal, Range range, Range channels,
                                 Body body) const {
    with_data(signal, [&](auto* data) {
      using Matrix = Strided<std::remove_pointer_t<decltype(data)>>;
      data += channels.begin * signal.channel;
      for_stretches(signal, range, [&](int64_t row, int64_t offset, int64_t step, int64_t count) {
        body(row, Matrix{data + offset, step, signal.channel}, count);
      });
    });
  }

  // A patch's lines are short, and strided if the convolution is: no vector would help there.
  template <class To, class From>
  KASAM_INLINE void copy_stretch(Strided<To> to, Strided<From> from, int64_t rows,
                                 int64_t columns) {
    const bool scattered = (to.row > 1 && (to.column != 1 || columns == 1)) ||
                           (from.row > 1 && (from.column != 1 || columns == 1));
    if (!scattered || rows > 256) return copy_matrix(to, from, rows, columns);
    copy_elements<Write::kAssign>(to, from, rows, columns);
  }
};

inline Lattice lattice_of(Range samples, const Box& box) {
  Lattice lattice{samples, {}};
  for (int axis = 0; axis < kAxes; ++axis)
    lattice.axes[axis] = {box[axis].begin, 1, box[axis].size()};
  return lattice;
}

inline Box whole_box(const Problem& problem, int64_t Axis::* size) {
  const Axis* axes = problem.axes;
  return {Range{0, axes[0].*size}, Range{0, axes[1].*size}, Range{0, axes[2].*size}};
}

inline Lattice all_inputs(const Problem& problem) {
  return lattice_of({0, problem.samples}, whole_box(problem, &Axis::size));
}

inline Lattice all_outputs(const Problem& problem) {
  return lattice_of({0, problem.samples}, whole_box(problem, &Axis::output_size));
}

// Whether each position of x gives just the same position of y.
inline bool is_pointwise(const Problem& problem) {
  return std::all_of(problem.axes, problem.axes + kAxes, [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 &&
           axis.output_size == axis.size;
  });
}

inline int64_t kernel_taps(const Problem& problem) {
  return problem.axes[0].kernel * problem.axes[1].kernel * problem.axes[2].kernel;
}

// Scratch memory that holds a box of y, or of its gradient, channels-last.
struct Staged {
  Lattice positions;
  Signal signal;
  int64_t origin;  // the offset, by the signal's strides, of the first element

  Staged(Scratch& scratch, Range samples, const Box& box, Range channels)
      : positions(lattice_of(samples, box)), origin(channels.begin) {
    signal.data = scratch.take<Real>(positions.rows() * channels.size());
    signal.dtype = kRealType, signal.channel = 1, signal.sample = channels.size();
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      signal.axis[axis] = signal.sample;
      origin += box[axis].begin * signal.sample;
      signal.sample *= box[axis].size();
    }
    origin += samples.begin * signal.sample;
  }

  // The positions from the one at `offset` on.
  Tile tile(int64_t offset) const {
    return {static_cast<Real*>(signal.data) + (offset - origin), signal.axis[kAxes - 1], 1};
  }
  Tile tile() const { return tile(origin); }
};

}  // namespace
}  // namespace kasam::cpu
