// How the wide path cuts its work to fit the caches.
#pragma once

#include "microkernels.h"

namespace kasam::cpu {
namespace {

constexpr int64_t kRowsInL1 = 64;  // of a tile

// Packing a slab costs K rows, so a larger K takes more rows to pay for it.
inline int64_t most_block_rows(const Problem& problem) {
  return std::clamp<int64_t>(32 * problem.num_basis, 512, 2048);
}

struct Blocking {
  int64_t rows, columns, width, features, loaded_features;

  Blocking(const Problem& problem, int64_t all_rows, int64_t all_columns, int64_t all_features) {
    const auto even = [](int64_t total, int64_t most, int64_t unit) {
      return total <= most ? total : round_up(ceil_div(total, ceil_div(total, most)), unit);
    };
    rows = even(all_rows, most_block_rows(problem), kLanes);
    // The block of y or of its gradient.
    constexpr int64_t kBlockBytes = 1 << 20;
    columns =
        even(all_columns, kBlockBytes / sizeof(Real) / rows / kTileWidth * kTileWidth, kTileWidth);
    width = std::min<int64_t>(kTileWidth, round_up(columns, kLanes));
    // The slab stays in L1 if a few features can, and the entries in L2.
    const int64_t feature_bytes = Slab::rows_in_use(problem, rows) * width * sizeof(Real);
    const int64_t entry_bytes = rows * problem.num_levels * (problem.order + 3) * sizeof(Real);
    constexpr int64_t kSlabInL1 = 16 << 10, kSlabInL2 = 256 << 10, kEntryBytes = 128 << 10;
    features = kSlabInL1 / feature_bytes;
    if (features < 4) features = std::clamp<int64_t>(kSlabInL2 / feature_bytes, 1, 8);
    features = std::min(features, std::max<int64_t>(2, kEntryBytes / entry_bytes));
    features = even(all_features, std::min<int64_t>(features, kMostBlockFeatures), 1);
    // x is read a cache line of features at a time.
    loaded_features = std::min(all_features, round_up(16, features));
  }

  int64_t padded_rows() const { return round_up(rows, kLanes); }
  int64_t tile_size() const { return padded_rows() * width; }
  int64_t tiles() const { return ceil_div(columns, kTileWidth); }
};

// A rough cost of one pass, to decide how many threads to use.
inline double pass_cycles(const Problem& problem) {
  const double positions = double(all_outputs(problem).rows()) * double(kernel_taps(problem));
  const double vectors = double(ceil_div(problem.outputs, kLanes));
  const double units = double(problem.groups * problem.inputs * problem.num_levels);
  return units * (positions * (4 + 3 * vectors) + 60 + 10 * vectors);
}

}  // namespace
}  // namespace kasam::cpu
