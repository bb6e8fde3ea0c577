// SiLU and its derivatives for vectors of values.
#pragma once

#include "simd.h"

namespace kasam::cpu {
namespace {

// exp of values in (-inf, 0], flushed to zero before it turns subnormal.
KASAM_INLINE Vec exp_of_negative(Vec x) {
  using Bits = Vector<std::conditional_t<kIsFloat, uint32_t, uint64_t>>;
  constexpr Real kLeast = kIsFloat ? -80 : -700, kRounder = kIsFloat ? 0x1.8p23 : 0x1.8p52;
  constexpr int kMantissa = kIsFloat ? 23 : 52, kTerms = kIsFloat ? 6 : 12;
  // ln 2 in two parts, the first short enough that its multiples are exact.
  constexpr Real kLn2High = 0.693359375, kLn2Low = -2.12194440054690582e-4;
  const Vec shifted = x * Real(1.4426950408889634) + kRounder, power = shifted - kRounder;
  const Vec rest = (x - power * kLn2High) - power * kLn2Low;
  // The Taylor series, as its even and odd halves: two short chains in place of one long one.
  Real coefficients[kTerms + 1] = {1};
  KASAM_UNROLL
  for (int n = 1; n <= kTerms; ++n) coefficients[n] = coefficients[n - 1] / n;
  const Vec square = rest * rest;
  Vec even = splat<Vec>(coefficients[kTerms]), odd = splat<Vec>(coefficients[kTerms - 1]);
  KASAM_UNROLL
  for (int n = kTerms - 2; n >= 0; n -= 2) {
    even = even * square + coefficients[n];
    if (n > 0) odd = odd * square + coefficients[n - 1];
  }
  const Vec series = even + odd * rest;
  const Vec scaled = (Vec)((Bits)series + ((Bits)shifted << kMantissa));
  return x > kLeast ? scaled : Vec{};
}

struct Sigmoid {
  Vec mirrored, value;
};

KASAM_INLINE Sigmoid mirrored_sigmoid(Vec x) {
  const Vec least = splat<Vec>(Real(-1000));
  Vec mirrored = x < -x ? x : -x;
  mirrored = mirrored > least ? mirrored : least;
  const Vec exp = exp_of_negative(mirrored);
  return {mirrored, exp / (exp + Real(1))};
}

KASAM_INLINE Vec silu(const SiluDerivative<Real>& derivative, Vec x, const Sigmoid& sigmoid) {
  return silu_value(derivative, x, sigmoid.mirrored, sigmoid.value);
}

// Writes each vector of x, activated and times any `scale`, `stride` after the one before.
inline void apply_silu(const SiluDerivative<Real>& derivative, const Real* x, const Real* scale,
                       int64_t count, Real* __restrict out, int64_t stride) {
  for (int64_t at = 0; at < count; at += kLanes, out += stride) {
    const Vec value = load(x + at), term = silu(derivative, value, mirrored_sigmoid(value));
    store(out, scale ? term * load(scale + at) : term);
  }
}

}  // namespace
}  // namespace kasam::cpu
