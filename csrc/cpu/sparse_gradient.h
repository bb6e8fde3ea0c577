// The weight's gradient as a list of its rows that are not zero.
#pragma once

#include <numeric>
#include <stdexcept>

#include "blocking.h"
#include "taps.h"

namespace kasam::cpu {
namespace {

// One input's taps, from every sample and group, in the order of the weight's rows.
class SortedTaps {
 public:
  struct Tap {
    int32_t row, group;
    uint32_t sample;
    Real factor;
  };

  explicit SortedTaps(const Problem& problem)
      : problem_(problem),
        per_value_(problem.num_levels * (problem.order + 1)),
        x_(scratch_, 1, problem.samples),
        scale_(scratch_, problem.scale.data != nullptr, problem.samples),
        taps_(scratch_, problem, 1, problem.samples, problem.derivative),
        found_(scratch_.take<Tap>(problem.samples * per_value_ * problem.groups)),
        spare_(scratch_.take<Tap>(problem.samples * per_value_ * problem.groups)) {}

  // Calls body(first tap, end) for each row that has taps.
  template <class Body>
  void for_rows(int64_t input, Body body) {
    const int64_t count = find(input);
    sort(count);
    for (const Tap *tap = found_, *end = found_ + count, *next; tap < end; tap = next) {
      for (next = tap + 1; next < end && next->row == tap->row;) ++next;
      body(tap, next);
    }
  }

 private:
  int64_t find(int64_t input) const {
    const Range samples{0, problem_.samples};
    const Lattice pixels = all_inputs(problem_);
    int64_t count = 0;
    for (int32_t group = 0; group < problem_.groups; ++group) {
      const Range channel = Range{0, 1} + (group * problem_.inputs + input);
      x_.read(problem_.x, pixels, samples, channel);
      if (problem_.scale.data) scale_.read(problem_.scale, pixels, samples, channel);
      taps_.locate(0, channel, x_[0], scale_.tile().data, samples.size());
      for (int64_t sample = 0; sample < samples.end; ++sample) {
        const auto [rows, factors] = taps_.of_row(sample);
        for (int at = 0; at < per_value_ * kLanes; at += kLanes) {
          found_[count] = {rows[at], group, uint32_t(sample), factors[at]};
          count += factors[at] != 0;
        }
      }
    }
    return count;
  }

  // A radix sort keeps the samples in order, and has no branch to mispredict.
  void sort(int64_t count) {
    const int bits = count < 128 ? 5 : 8;
    for (int shift = 0; (problem_.num_basis - 1) >> shift;
         shift += bits, std::swap(found_, spare_)) {
      const auto digit = [&](int64_t at) { return found_[at].row >> shift & ((1 << bits) - 1); };
      int64_t places[256];
      std::fill_n(places, 1 << bits, 0);
      for (int64_t at = 0; at < count; ++at) ++places[digit(at)];
      std::exclusive_scan(places, places + (1 << bits), places, int64_t(0));
      for (int64_t at = 0; at < count; ++at) spare_[places[digit(at)]++] = found_[at];
    }
  }

  const Problem& problem_;
  const int per_value_;
  Scratch scratch_;
  const Columns x_, scale_;
  const Taps taps_;
  Tap *found_, *spare_;
};

// Without `sums`, counts the rows that taps touch: input i's are `starts[i]` to `starts[i + 1]`.
// Given those and `sums`, fills it. The rows of the upstream gradient must be contiguous.
inline void touched_rows(const Problem& problem, int64_t* starts, const RowList& sums) {
  using Tap = SortedTaps::Tap;
  const int threads = threads_for(2 * pass_cycles(problem));
  const int64_t parts = std::min<int64_t>(problem.inputs, threads);
  prefer_huge_pages(sums.values, sums.rows * sums.width);
  parallel_tasks(parts, threads, [&](int64_t part) {
    SortedTaps taps(problem);
    Scratch scratch;
    Real* sum = scratch.take<Real>(sums.width);
    const Range inputs = Range{0, problem.inputs}.part(part, parts);
    for (int64_t input = inputs.begin; input < inputs.end; ++input) {
      if (!sums.values.data) {
        starts[input + 1] = 0;
        taps.for_rows(input, [&](const Tap*, const Tap*) { ++starts[input + 1]; });
        continue;
      }
      int64_t place = starts[input];
      taps.for_rows(input, [&](const Tap* tap, const Tap* end) {
        if (place == starts[input + 1])
          throw std::runtime_error("x changed during its backward pass");
        sums.indices[2 * place] = input, sums.indices[2 * place + 1] = tap->row;
        fill(sum, sums.width);
        with_data(problem.y, [&](const auto* grad) {
          for (; tap < end; ++tap) {
            const int64_t first = tap->group * problem.outputs;
            scaled_row(grad + tap->sample * problem.y.sample + first, tap->factor)
                .add_to(sum + first, problem.outputs);
          }
        });
        write({sums.values, place++ * sums.width, 0, 1}, {sum, 0, 1}, 1, sums.width);
      });
    }
  });
  starts[0] = 0;
  if (!sums.values.data) std::partial_sum(starts, starts + problem.inputs + 1, starts);
}

// Moves the rows that are not zero to the front of the list, and counts them. With `num_basis`, the
// list holds every row of a weight, and its indices are not yet filled in.
inline int64_t compact_rows(const RowList& list, int64_t num_basis) {
  int64_t count = 0;
  with_data(list.values, [&](auto* data) {
    const int64_t width = list.width;
    int64_t* indices = list.indices;
    for (int64_t at = 0, input = 0, basis = 0; at < list.rows; ++at, ++basis) {
      if (!num_basis) {
        input = indices[2 * at], basis = indices[2 * at + 1];
      } else if (basis == num_basis) {
        ++input, basis = 0;
      }
      const auto* row = data + at * width;
      if (std::all_of(row, row + width, [](auto each) { return Real(each) == 0; })) continue;
      if (count != at) std::copy_n(row, width, data + count * width);
      indices[2 * count] = input, indices[2 * count + 1] = basis;
      ++count;
    }
  });
  return count;
}

}  // namespace
}  // namespace kasam::cpu
