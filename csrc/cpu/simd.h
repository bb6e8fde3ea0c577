// Vectors of Real for one instruction set, on the compiler's vector extensions.
//
// This header and those that include it are compiled once for each instruction set and each Real,
// so everything in them has internal linkage.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../basis.h"
#include "runtime.h"

#define KASAM_LAMBDA __attribute__((always_inline))
#define KASAM_UNROLL_BY_4 _Pragma("GCC unroll 4")
// Stops the compiler from turning a short loop into a call of memcpy or a longer vector loop.
#define KASAM_KEEP_LOOP asm volatile("")

namespace kasam::cpu {
namespace {

using Real = KASAM_REAL;
constexpr bool kIsFloat = sizeof(Real) == 4;
constexpr DType kRealType = kIsFloat ? DType::kFloat32 : DType::kFloat64;

// At least a quad of lanes, even where that takes two registers.
constexpr int kLanes = std::max<int>(4, KASAM_VECTOR_BYTES / sizeof(Real));
#if KASAM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32 * KASAM_VECTOR_BYTES / (kLanes * sizeof(Real));
#else
constexpr int kRegisters = 16 * KASAM_VECTOR_BYTES / (kLanes * sizeof(Real));
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kLanes>
using Vector = typename VectorOf<T, Lanes>::type;
using Vec = Vector<Real>;
using Quad = Vector<Real, 4>;
using Indices = Vector<int32_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  Range operator+(int64_t shift) const { return {begin + shift, end + shift}; }
  // One of `parts` nearly equal pieces, cut at multiples of `unit`.
  Range part(int64_t index, int64_t parts, int64_t unit = 1) const {
    if (parts == 1) return *this;
    const int64_t units = ceil_div(size(), unit);
    return {std::min(end, begin + units * index / parts * unit),
            std::min(end, begin + units * (index + 1) / parts * unit)};
  }
};

// Calls body(piece) for pieces of `range` of at most `step`, in order.
template <class Body>
KASAM_INLINE void for_blocks(Range range, int64_t step, Body body) {
  for (int64_t at = range.begin; at < range.end; at += step) {
    body(Range{at, std::min(range.end, at + step)});
  }
}

// Calls body(std::integral_constant) with the compile-time form of a value in [Least, Most].
template <int Least, int Most, class Body>
KASAM_INLINE void with_constant(int value, Body body) {
  if constexpr (Least == Most) {
    body(std::integral_constant<int, Least>{});
  } else if (value == Least) {
    body(std::integral_constant<int, Least>{});
  } else {
    with_constant<Least + 1, Most>(value, body);
  }
}

template <class V = Vec, class T>
KASAM_INLINE V load(const T* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V, class T>
KASAM_INLINE void store(T* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(std::declval<V>()[0]);

template <class Pick, class V, int... Lane>
KASAM_INLINE auto shuffle_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Pick::source(Lane, kLanesOf<V>)...);
#else
  constexpr int n = kLanesOf<V>;
  return Vector<std::decay_t<decltype(a[0])>, sizeof...(Lane)>{
      (Pick::source(Lane, n) < n ? a : b)[Pick::source(Lane, n) % n]...};
#endif
}

// Lane i of the result is lane Pick::source(i, lanes) of a and b laid end to end.
template <class Pick, int Lanes = kLanes, class V>
KASAM_INLINE auto shuffle(V a, V b) {
  return shuffle_lanes<Pick>(a, b, std::make_integer_sequence<int, Lanes>{});
}

template <int First>
struct From {
  static constexpr int source(int lane, int) { return First + lane; }
};

// Within each quad, interleaves the low or the high pairs of a and b.
template <int High>
struct Zip {
  static constexpr int source(int lane, int lanes) {
    return (lane & ~3) + 2 * High + (lane & 3) / 2 + (lane & 1) * lanes;
  }
};

// Of each two neighbouring blocks of lanes, a's and then b's low one or high one.
template <int Block, int High>
struct Blocks {
  static constexpr int source(int lane, int lanes) {
    return (lane & ~Block) + High * Block + (lane & Block ? lanes : 0);
  }
};

template <class V>
KASAM_INLINE auto join(V low, V high) {
  return shuffle<From<0>, 2 * kLanesOf<V>>(low, high);
}

template <int First, int Lanes, class V>
KASAM_INLINE auto lanes_of(V vector) {
  return shuffle<From<First>, Lanes>(vector, vector);
}

// Transposes the 4 x 4 block in each quad of lanes.
KASAM_INLINE void transpose_quads(Vec* v) {
  const Vec low01 = shuffle<Zip<0>>(v[0], v[1]), high01 = shuffle<Zip<1>>(v[0], v[1]);
  const Vec low23 = shuffle<Zip<0>>(v[2], v[3]), high23 = shuffle<Zip<1>>(v[2], v[3]);
  v[0] = shuffle<Blocks<2, 0>>(low01, low23);
  v[1] = shuffle<Blocks<2, 1>>(low01, low23);
  v[2] = shuffle<Blocks<2, 0>>(high01, high23);
  v[3] = shuffle<Blocks<2, 1>>(high01, high23);
}

template <int Lanes, class Address>
KASAM_INLINE auto join_quads(int lane, Address address) {
  if constexpr (Lanes == 4) {
    return load<Quad>(address(lane));
  } else {
    return join(join_quads<Lanes / 2>(lane, address),
                join_quads<Lanes / 2>(lane + Lanes / 2, address));
  }
}

// v[j][lane] = address(lane)[j] for j < 4: four gathers for the price of one load a lane.
template <class Address>
KASAM_INLINE void load_quads(Vec* v, Address address) {
  KASAM_UNROLL
  for (int j = 0; j < 4; ++j) v[j] = join_quads<kLanes>(j, address);
  transpose_quads(v);
}

template <int First = 0, class Use>
KASAM_INLINE void split_quads(const Vec* v, Use use) {
  KASAM_UNROLL
  for (int j = 0; j < 4; ++j) use(First + j, lanes_of<First, 4>(v[j]));
  if constexpr (First + 4 < kLanes) split_quads<First + 4>(v, use);
}

// Calls use(lane, {v[0][lane], ..., v[3][lane]}) for each lane in order. Overwrites v.
template <class Use>
KASAM_INLINE void for_quads(Vec* v, Use use) {
  transpose_quads(v);
  split_quads(v, use);
}

// Lane i of the result is the sum of the lanes of v[i].
template <int Count = kLanes>
KASAM_INLINE Vec sum_each(const Vec* v) {
  if constexpr (Count == 4) {
    Vec block[4] = {v[0], v[1], v[2], v[3]};
    transpose_quads(block);
    return (block[0] + block[1]) + (block[2] + block[3]);
  } else {
    const Vec a = sum_each<Count / 2>(v), b = sum_each<Count / 2>(v + Count / 2);
    return shuffle<Blocks<Count / 2, 0>>(a, b) + shuffle<Blocks<Count / 2, 1>>(a, b);
  }
}

template <class V, class Combine>
KASAM_INLINE auto fold_lanes(V vector, Combine combine) {
  constexpr int kHalf = kLanesOf<V> / 2;
  if constexpr (kHalf == 1) {
    return combine(vector[0], vector[1]);
  } else {
    return fold_lanes(combine(lanes_of<0, kHalf>(vector), lanes_of<kHalf, kHalf>(vector)), combine);
  }
}

template <class V>
KASAM_INLINE Real sum_lanes(V vector) {
  if constexpr (std::is_same_v<V, Real>) {
    return vector;
  } else {
    return fold_lanes(vector, [](auto a, auto b) KASAM_LAMBDA { return a + b; });
  }
}

// Calls body(column, zero) for vectors, then a quad, then single Reals, that cover the columns.
template <class Body>
KASAM_INLINE void for_row_chunks(int64_t at, int64_t end, Body body) {
  const auto sweep = [&](auto zero) KASAM_LAMBDA {
    for (constexpr int kStep = sizeof zero / sizeof(Real); at + kStep <= end; at += kStep) {
      KASAM_KEEP_LOOP;
      body(at, zero);
    }
  };
  sweep(Vec{}), sweep(Quad{}), sweep(Real{});
}

KASAM_INLINE void fill(Real* to, int64_t count, Real value = 0) { std::fill_n(to, count, value); }

}  // namespace
}  // namespace kasam::cpu
