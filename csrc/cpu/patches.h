// Which input positions meet which kernel taps.
//
// A convolution runs as linear layers over its *input* pixels, so that each pixel is located once:
// a pixel's outputs are (tap, output channel) pairs, which are then added into y at the tap's
// shift. A patch is a set of pixels that share their taps. A linear layer is one patch with one
// tap.
#pragma once

#include <numeric>
#include <vector>

#include "geometry.h"

namespace kasam::cpu {
namespace {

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

constexpr int64_t kRowsInL1 = 64;  // of a tile

// Where in y, or in its gradient, a block of a patch's pixels lands through each tap.
class Landings {
 public:
  Landings(const Patch& patch, const Box& box, const Signal& y) : patch_(patch), box_(box), y_(y) {}

  void choose(Range rows) {
    count_ = rows.size();
    const int64_t width = patch_.strips[2].pixels.count, height = patch_.strips[1].pixels.count;
    const int64_t depth = patch_.strips[0].pixels.count, line = rows.begin / width;
    int64_t a2 = rows.begin % width, a1 = line % height, a0 = line / height % depth;
    int64_t sample = patch_.samples.begin + line / height / depth;
    const Longs lanes = {0, 1, 2, 3}, steps = lanes * y_.axis[2];
    for (int64_t row = 0; row < rows.size(); row += width - std::exchange(a2, 0)) {
      const int64_t origin = sample * y_.sample + a0 * y_.axis[0] + a1 * y_.axis[1];
      for (int64_t at = row, a = a2; a < width && at < rows.size(); at += kStep, a += kStep) {
        store(origins_ + at, origin + a * y_.axis[2] + steps);
        store(indices_[0] + at, a0 + Longs{}), store(indices_[1] + at, a1 + Longs{});
        store(indices_[2] + at, a + lanes);
      }
      if (++a1 == height) {
        a1 = 0;
        if (++a0 == depth) a0 = 0, ++sample;
      }
    }
  }

  // Row r lands at `shift + offsets[r]`, or outside the box if `offsets[r]` is negative.
  struct Places {
    const int64_t* offsets;
    int64_t shift;
  };

  Places through(int64_t tap) {
    const auto index = patch_.split_tap(tap);
    Places places{origins_, 0};
    for (int axis = 0; axis < kAxes; ++axis) {
      const Strip& strip = patch_.strips[axis];
      const int64_t origin = strip.origin - index[axis] * strip.shift;
      const int64_t least = box_[axis].begin - origin, most = box_[axis].end - 1 - origin;
      places.shift += origin * y_.axis[axis];
      if (least <= 0 && most >= strip.pixels.count - 1) continue;
      const int64_t* offsets = std::exchange(places.offsets, landings_);
      for (int64_t at = 0, count = count_; at < count; at += kStep) {
        const Longs a = load<Longs>(indices_[axis] + at);
        store(landings_ + at, load<Longs>(offsets + at) | (((a - least) | (most - a)) & INT64_MIN));
      }
    }
    return places;
  }

 private:
  static constexpr int kStep = 4;
  using Longs = Vector<int64_t, kStep>;

  const Patch& patch_;
  const Box box_;
  const Signal& y_;
  int64_t count_ = 0;
  using List = int64_t[kRowsInL1 + 2 * kStep];
  alignas(64) List origins_, landings_, indices_[kAxes];
};

}  // namespace
}  // namespace kasam::cpu
