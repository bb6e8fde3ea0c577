// Which input positions meet which kernel taps.
//
// A convolution runs as linear layers over its *input* pixels, so that each pixel is located once:
// a pixel's outputs are (tap, output channel) pairs, which are then added into y at the tap's
// shift. A patch is a set of pixels that share their taps. A linear layer is one patch with one
// tap.
#pragma once

#include <array>
#include <numeric>
#include <vector>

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
    for (int64_t row = range.begin; row < range.end;) {
      int64_t offset = origin, rest = row;
      for (int level = 0; level < depth; rest /= counts[level++]) {
        offset += rest % counts[level] * steps[level];
      }
      const int64_t count = std::min(range.end - row, counts[0] - row % counts[0]);
      body(row - range.begin, offset, steps[0], count);
      row += count;
    }
  }

  void read(Tile to, const Signal& from, Range range, Range channels) const {
    for_stretches(from, range, [&](int64_t row, int64_t offset, int64_t step, int64_t count) {
      const Region region{from, offset + channels.begin * from.channel, step, from.channel};
      cpu::read(to.at(row, 0), region, count, channels.size());
    });
  }

  void write(const Signal& to, Tile from, Range range, Range channels) const {
    for_stretches(to, range, [&](int64_t row, int64_t offset, int64_t step, int64_t count) {
      const Region region{to, offset + channels.begin * to.channel, step, to.channel};
      cpu::write(region, from.at(row, 0), count, channels.size());
    });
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

// One axis of a patch. Pixel a and tap b feed output `origin + a - b * shift`, if there is one.
struct Strip {
  Steps pixels, taps;
  int64_t origin, shift;
};

struct Patch {
  Range samples;
  Strip strips[kAxes];

  Lattice pixels() const {
    return {samples, {strips[0].pixels, strips[1].pixels, strips[2].pixels}};
  }
  int64_t taps() const {
    return strips[0].taps.count * strips[1].taps.count * strips[2].taps.count;
  }

  std::array<int64_t, kAxes> split_tap(int64_t tap) const {
    if (tap == 0) return {};
    const int64_t inner = strips[2].taps.count, middle = strips[1].taps.count;
    return {tap / (inner * middle), tap / inner % middle, tap % inner};
  }

  int64_t tap_offset(int64_t tap, const Table& table) const {
    const auto index = split_tap(tap);
    int64_t offset = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      offset += (strips[axis].taps.first + index[axis] * strips[axis].taps.step) * table.tap[axis];
    }
    return offset;
  }

  // Calls body(row, offset, count) for stretches of `range` along the last axis that feed outputs
  // within `box` through `tap`. `offset` is the first one's in `y`; `row` counts from the range's
  // start.
  template <class Body>
  void for_outputs(int64_t tap, const Box& box, const Signal& y, Range range, Body body) const {
    const auto index = split_tap(tap);
    int64_t origin[kAxes];
    for (int axis = 0; axis < kAxes; ++axis) {
      origin[axis] = strips[axis].origin - index[axis] * strips[axis].shift;
    }
    const int64_t width = strips[2].pixels.count, height = strips[1].pixels.count;
    const int64_t depth = strips[0].pixels.count;
    const int64_t first = std::max<int64_t>(0, box[2].begin - origin[2]);
    const int64_t last = std::min(width, box[2].end - origin[2]);
    const int64_t line = range.begin / width;
    int64_t a1 = line % height, a0 = line / height % depth;
    int64_t sample = samples.begin + line / height / depth;
    for (int64_t start = line * width; start < range.end; start += width) {
      const int64_t out0 = origin[0] + a0, out1 = origin[1] + a1;
      const int64_t begin = std::max(first, range.begin - start);
      const int64_t end = std::min(last, range.end - start);
      if (begin < end && box[0].begin <= out0 && out0 < box[0].end && box[1].begin <= out1 &&
          out1 < box[1].end) {
        const int64_t offset = sample * y.sample + out0 * y.axis[0] + out1 * y.axis[1] +
                               (origin[2] + begin) * y.axis[2];
        body(start + begin - range.begin, offset, end - begin);
      }
      if (++a1 == height) {
        a1 = 0;
        if (++a0 == depth) a0 = 0, ++sample;
      }
    }
  }
};

// The strips whose pixels feed `outputs`. A stride sorts pixels into phases with taps of their own.
// Near an edge a pixel uses only some of its phase's taps; if that would waste much work, and
// `other_rows` make small strips worth packing weights for, each set of taps gets a strip.
inline std::vector<Strip> strips_of(const Axis& axis, Range outputs, int64_t other_rows) {
  std::vector<Strip> strips;
  const int64_t tap_step = axis.stride / std::gcd(axis.stride, axis.dilation);
  const int64_t shift = tap_step * axis.dilation / axis.stride;
  for (int64_t first_tap = 0; first_tap < std::min(tap_step, axis.kernel); ++first_tap) {
    const int64_t taps = ceil_div(axis.kernel - first_tap, tap_step);
    // A pixel is numbered by the output that the phase's first tap sends it to.
    const int64_t pixel_zero = first_tap * axis.dilation - axis.padding;
    const int64_t begin =
        std::max(outputs.begin, ceil_div(std::max<int64_t>(0, -pixel_zero), axis.stride));
    const int64_t end =
        std::min(outputs.end + (taps - 1) * shift,
                 ceil_div(std::max<int64_t>(0, axis.size - pixel_zero), axis.stride));
    const auto taps_of = [&](int64_t pixel) {
      return Range{ceil_div(std::max<int64_t>(0, pixel - outputs.end + 1), shift),
                   std::min(taps, (pixel - outputs.begin) / shift + 1)};
    };
    const auto add = [&](Range pixels, Range used) {
      if (used.size() <= 0) return;
      strips.push_back({{pixel_zero + pixels.begin * axis.stride, axis.stride, pixels.size()},
                        {first_tap + used.begin * tap_step, tap_step, used.size()},
                        pixels.begin - used.begin * shift,
                        shift});
    };
    if (begin >= end) continue;
    const Range all_taps{taps_of(begin).begin, taps_of(end - 1).end};
    int64_t useful = 0;
    for (int64_t tap = all_taps.begin; tap < all_taps.end; ++tap) {
      useful +=
          std::min(end, outputs.end + tap * shift) - std::max(begin, outputs.begin + tap * shift);
    }
    if (other_rows < 48 || (end - begin) * all_taps.size() * 100 <= useful * 115) {
      add({begin, end}, all_taps);
      continue;
    }
    for (int64_t start = begin, stop; start < end; start = stop) {
      const Range used = taps_of(start);
      for (stop = start + 1;
           stop < end && taps_of(stop).begin == used.begin && taps_of(stop).end == used.end;) {
        ++stop;
      }
      add({start, stop}, used);
    }
  }
  return strips;
}

// Calls body(patch) for disjoint patches that hold every pixel which feeds `outputs`.
template <class Body>
void for_patches(const Problem& problem, Range samples, const Box& outputs, Body body) {
  if (is_pointwise(problem)) {
    Patch patch{samples, {}};
    for (int axis = 0; axis < kAxes; ++axis) {
      const Range along = outputs[axis];
      patch.strips[axis] = {{along.begin, 1, along.size()}, {0, 1, 1}, along.begin, 0};
    }
    return body(patch);
  }
  std::vector<Strip> strips[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t others = lattice_of(samples, outputs).rows() / outputs[axis].size();
    strips[axis] = strips_of(problem.axes[axis], outputs[axis], others);
  }
  for (const Strip& outer : strips[0]) {
    for (const Strip& middle : strips[1]) {
      for (const Strip& inner : strips[2]) body(Patch{samples, {outer, middle, inner}});
    }
  }
}

// Whether each pixel is in some window. One that is not has a gradient of zero.
inline bool feeds_every_pixel(const Problem& problem) {
  return std::all_of(problem.axes, problem.axes + kAxes, [](const Axis& axis) {
    const int64_t last = (axis.output_size - 1) * axis.stride + axis.kernel - axis.padding;
    return axis.dilation == 1 && axis.stride <= axis.kernel && last >= axis.size;
  });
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
