// How the wide path cuts its work to fit the caches.
#pragma once

#include "microkernels.h"

namespace kasam::cpu {
namespace {

// Packing a slab costs K rows, so a larger K takes more rows to pay for it.
inline int64_t most_block_rows(const Problem& problem) {
  return std::clamp<int64_t>(32 * problem.num_basis, 512, 2048);
}

struct Blocking : BlockSizes {
  Blocking(const Problem& problem, int64_t all_rows, int64_t all_columns, int64_t all_features) {
    const auto even = [](int64_t total, int64_t most, int64_t unit) {
      return total <= most ? total : round_up(ceil_div(total, ceil_div(total, most)), unit);
    };
    rows = even(all_rows, most_block_rows(problem), kLanes);
    // The block of y or of its gradient.
    constexpr int64_t kBlockBytes = 1 << 20, kMostColumns = 1024;
    columns = even(all_columns,
                   std::min<int64_t>(kMostColumns,
                                     kBlockBytes / sizeof(Real) / rows / kTileWidth * kTileWidth),
                   kTileWidth);
    width = std::min<int64_t>(kTileWidth, round_up(columns, kLanes));
    // The slab stays in L1 if a few features can, and the entries in L2.
    const int64_t feature_bytes = Slab::rows_in_use(problem, rows) * width * sizeof(Real);
    const int64_t entry_bytes = rows * problem.num_levels * (problem.order + 3) * sizeof(Real);
    constexpr int64_t kSlabInL1 = 16 << 10, kSlabInL2 = 256 << 10, kEntryBytes = 128 << 10;
    features = kSlabInL1 / feature_bytes;
    if (features < 4) features = std::clamp<int64_t>(kSlabInL2 / feature_bytes, 1, 8);
    features = std::min(features, std::max<int64_t>(2, kEntryBytes / entry_bytes));
    features = even(all_features, std::min<int64_t>(features, kMostBlockFeatures), 1);
    // At least a cache line of x; more where the base weight is the larger of the two.
    loaded_features = std::min(all_features, round_up(rows > 64 ? 16 : 48, features));
  }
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
