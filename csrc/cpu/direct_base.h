// The direct path's base term: three small matrix products.
#pragma once

#include "taps.h"

namespace kasam::cpu {
namespace {

// One group's base weights [inputs, outputs], or their gradient, for a few rows of activated inputs
// and of outputs. Vectors run along the inputs, where the weights lie; if those are too few, along
// the outputs of a transposed copy.
class BaseProducts {
 public:
  BaseProducts(int64_t rows, int64_t inputs, int64_t outputs)
      : rows_(rows),
        inputs_(inputs),
        outputs_(outputs),
        turned_(inputs < std::min<int64_t>(8 * kLanes, 4 * rows) && outputs > 2 * inputs),
        copy_{turned_ ? scratch_.take<Real>(inputs * outputs) : nullptr, outputs, 1} {}

  // y += activated @ weights
  template <class T>
  KASAM_LAMBDA void forward(Strided<T> weights, Tile activated, Tile y) const {
    if (!turned_) return add_dots(weights.transposed(), outputs_, inputs_, activated, y);
    copy_matrix(copy_, weights, inputs_, outputs_);
    add_rows(copy_, inputs_, outputs_, activated, y);
  }

  // pulls += grad @ weights.T
  template <class T>
  KASAM_LAMBDA void input_gradient(Strided<T> weights, Tile pulls, Tile grad) const {
    if (!turned_) return add_rows(weights.transposed(), outputs_, inputs_, grad, pulls);
    copy_matrix(copy_, weights, inputs_, outputs_);
    add_dots(copy_, inputs_, outputs_, grad, pulls);
  }

  // sums += activated.T @ grad
  KASAM_LAMBDA void weight_gradient(Tile sums, Tile activated, Tile grad) const {
    if (!turned_) return add_outer(sums.transposed(), outputs_, inputs_, grad, activated);
    fill(copy_.data, inputs_ * outputs_);
    add_outer(copy_, inputs_, outputs_, activated, grad);
    copy_matrix<Write::kAdd>(sums, copy_, inputs_, outputs_);
  }

 private:
  // Each of these has a matrix of `lines` contiguous lines of `length`.
  template <class Body>
  KASAM_LAMBDA void for_pairs(int64_t lines, Body body) const {
    for (int64_t line = 0, rows = rows_; line < lines; ++line) {
      for (int64_t row = 0; row < rows; ++row) body(line, row);
    }
  }

  template <class T>
  KASAM_LAMBDA void add_dots(Strided<T> matrix, int64_t lines, int64_t length, Tile with,
                             Tile to) const {
    for_pairs(lines, [&](int64_t line, int64_t row) KASAM_LAMBDA {
      to(row, line) += scaled_row(&matrix(line, 0), 1).dot(&with(row, 0), length);
    });
  }

  template <class T>
  KASAM_LAMBDA void add_rows(Strided<T> matrix, int64_t lines, int64_t length, Tile factors,
                             Tile to) const {
    for_pairs(lines, [&](int64_t line, int64_t row) KASAM_LAMBDA {
      scaled_row(&matrix(line, 0), factors(row, line)).add_to(&to(row, 0), length);
    });
  }

  KASAM_LAMBDA void add_outer(Tile matrix, int64_t lines, int64_t length, Tile factors,
                              Tile from) const {
    for_pairs(lines, [&](int64_t line, int64_t row) KASAM_LAMBDA {
      scaled_row(&from(row, 0), factors(row, line)).add_to(&matrix(line, 0), length);
    });
  }

  Scratch scratch_;
  const int64_t rows_, inputs_, outputs_;
  const bool turned_;
  const Tile copy_;
};

}  // namespace
}  // namespace kasam::cpu
