// Measures the limit that the benchmarks compare the kernels with.
#pragma once

#include "simd.h"

namespace kasam::cpu {
namespace {

// Keeps every thread's multiply-add units full for a moment, and returns how many they did.
inline int64_t spin() {
  constexpr int kChains = 12, kRounds = 1 << 19;
  const int threads = threads_for(1e9);
  parallel_tasks(threads, threads, [](int64_t) {
    volatile Real unknown = 0.5, result;
    const Vec factor = splat<Vec>(Real(unknown));
    Vec sums[kChains];
    for (Vec& sum : sums) sum = splat<Vec>(Real(unknown));
    for (int round = 0; round < kRounds; ++round) {
      KASAM_UNROLL
      for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + factor;
    }
    KASAM_UNROLL
    for (int chain = 0; chain < kChains; ++chain) result = sum_lanes(sums[chain]);
    (void)result;
  });
  return int64_t(threads) * kChains * kRounds * kLanes;
}

}  // namespace
}  // namespace kasam::cpu
