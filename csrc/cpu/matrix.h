// Copies between tensors, of any dtype and strides, and the kernels' tiles of Real.
#pragma once

#include "simd.h"

namespace kasam::cpu {
namespace {

template <class To, class From>
KASAM_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit conversions have no branches, so that loops over them vectorise.
struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = uint16_t(value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16);
  }
  template <class Floats, class Ints>
  KASAM_INLINE Floats widen(Ints bits) {
    return bit_cast<Floats>(bits << 16);
  }
  explicit operator float() const { return widen<float>(uint32_t(bits)); }
};

struct Float16 {
  uint16_t bits;
  explicit Float16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    const auto size = int32_t(wide & 0x7fffffff);
    // Adding 0.5 rounds to a multiple of 2^-24, the spacing of the subnormals.
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const int32_t normal = std::min((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
    const int32_t number = size < (113 << 23) ? subnormal : normal;
    bits = uint16_t((wide >> 16 & 0x8000) | uint32_t(size > 0x7f800000 ? 0x7e00 : number));
  }
  template <class Floats, class Ints>
  KASAM_INLINE Floats widen(Ints bits) {
    const Ints size = (bits & 0x7fff) << 13, normal = size + (112 << 23);
    // A subnormal, given the smallest exponent, is too large by just the smallest normal.
    const Ints subnormal = bit_cast<Ints>(bit_cast<Floats>(size + (113 << 23)) - 0x1p-14f);
    const Ints wide = size < (1 << 23)    ? subnormal
                      : size < (31 << 23) ? normal
                                          : normal + (112 << 23);
    return bit_cast<Floats>(wide | (bits & 0x8000) << 16);
  }
  explicit operator float() const { return widen<float>(uint32_t(bits)); }
};

// A Real or a vector of them, from elements of any type.
template <class V, class T>
KASAM_INLINE V load_as(const T* from) {
  constexpr int kCount = sizeof(V) / sizeof(Real);
  if constexpr (std::is_same_v<T, Real>) {
    return load<V>(from);
#ifdef __F16C__
  } else if constexpr (std::is_same_v<T, Float16> && kCount == 1) {
    return _cvtsh_ss(from->bits);
  } else if constexpr (std::is_same_v<T, Float16> && kCount == 8) {
    return _mm256_cvtph_ps(load<__m128i>(from));
#endif
  } else if constexpr (kCount == 1) {
    return Real(*from);
  } else {
    return T::template widen<V>(
        __builtin_convertvector(load<Vector<uint16_t, kCount>>(from), Vector<uint32_t, kCount>));
  }
}

// A place in a matrix, and the strides from it.
template <class T>
struct Strided {
  T* data;
  int64_t row, column;
  T& operator()(int64_t r, int64_t c) const { return data[r * row + c * column]; }
  Strided at(int64_t r, int64_t c) const { return {data + r * row + c * column, row, column}; }
  Strided transposed() const { return {data, column, row}; }
};
using Tile = Strided<Real>;

// The same within a tensor whose dtype is known at run time.
struct Region {
  View view;
  int64_t offset, row, column;
};

enum class Write { kAssign, kAdd };

template <Write How, class V>
KASAM_INLINE void put(Real* to, V value) {
  store(to, How == Write::kAdd ? load<V>(to) + value : value);
}

template <Write How, class To, class From>
KASAM_INLINE void put_one(To& to, From from) {
  to = To(How == Write::kAdd ? Real(to) + Real(from) : Real(from));
}

template <Write How, class To, class From>
KASAM_INLINE void convert_row(To* __restrict to, From* __restrict from, int64_t count) {
  int64_t at = 0;
#ifdef __F16C__
  if constexpr (How == Write::kAssign &&
                (std::is_same_v<To, Float16> || std::is_same_v<From, Float16>)) {
    for (; at + 8 <= count; at += 8) {
      const auto values = load_as<Vector<float, 8>>(from + at);
      if constexpr (std::is_same_v<To, Float16>) {
        store(&to[at].bits, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
      } else {
        store(to + at, values);
      }
    }
  }
#endif
  for (; at < count; ++at) put_one<How>(to[at], from[at]);
}

// Copies `Rows` contiguous rows together, which spreads the loops' overhead when they are short.
template <Write How, int Rows, class To, class From>
KASAM_INLINE void copy_rows(Strided<To> to, Strided<From> from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    for_row_chunks(0, count, [&](int64_t at, auto zero) KASAM_LAMBDA {
      KASAM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        put<How>(to.data + r * to.row + at, load<decltype(zero)>(from.data + r * from.row + at));
      }
    });
  } else {
    for (int r = 0; r < Rows; ++r)
      convert_row<How>(to.data + r * to.row, from.data + r * from.row, count);
  }
}

// For matrices whose rows are both contiguous.
template <Write How = Write::kAssign, class To, class From>
KASAM_INLINE void copy_contiguous(Strided<To> to, Strided<From> from, int64_t rows,
                                  int64_t columns) {
  if (columns < kLanes && from.row == columns && to.row == columns)
    columns *= std::exchange(rows, 1);
  int64_t r = 0;
  if constexpr (std::is_same_v<To, From>) {
    for (; r + 4 <= rows; r += 4) copy_rows<How, 4>(to.at(r, 0), from.at(r, 0), columns);
  }
  for (; r < rows; ++r) copy_rows<How, 1>(to.at(r, 0), from.at(r, 0), columns);
}

KASAM_INLINE void add_to(Real* to, Real* from, int64_t count) {
  copy_rows<Write::kAdd, 1>(Tile{to, 0, 1}, Tile{from, 0, 1}, count);
}

// Calls body(row, column, chunk) for chunks, of any width, that cover a matrix of short rows.
template <class Body>
KASAM_INLINE void for_chunks(int64_t rows, int64_t columns, Body body) {
  int64_t at = 0;
  const auto sweep = [&](auto chunk, auto count) KASAM_LAMBDA {
    for (constexpr int kStep = sizeof chunk / sizeof(Real) * count(); at + kStep <= columns;
         at += kStep) {
      KASAM_UNROLL_BY_4
      for (int64_t row = 0; row < rows; ++row) body(row, at, chunk, count);
    }
  };
  constexpr std::integral_constant<int, 1> kOne;
  sweep(Vec{}, std::integral_constant<int, 2>{}), sweep(Vec{}, kOne), sweep(Quad{}, kOne),
      sweep(Real{}, kOne);
}

// Adds each row of `from` to the one at its offset from `to`, unless that is negative.
inline void scatter_rows(Real* to, const int64_t* offsets, Tile from, int64_t rows,
                         int64_t columns) {
  for_chunks(rows, columns, [&](int64_t row, int64_t at, auto chunk, auto count) KASAM_LAMBDA {
    const int64_t offset = offsets[row];
    if (offset < 0) return;
    KASAM_UNROLL
    for (int v = 0; v < decltype(count)::value; ++v) {
      put<Write::kAdd>(to + at + offset + v * kLanes,
                       load<decltype(chunk)>(from.data + row * from.row + at + v * kLanes));
    }
  });
}

// The reverse. A negative offset gives a row of zeros.
inline void gather_rows(Tile to, const Real* from, const int64_t* offsets, int64_t rows,
                        int64_t columns) {
  static constexpr Real kZeros[2 * kLanes] = {};
  for_chunks(rows, columns, [&](int64_t row, int64_t at, auto chunk, auto count) KASAM_LAMBDA {
    const Real* source = offsets[row] < 0 ? kZeros : from + at + offsets[row];
    KASAM_UNROLL
    for (int v = 0; v < decltype(count)::value; ++v) {
      store(to.data + row * to.row + at + v * kLanes, load<decltype(chunk)>(source + v * kLanes));
    }
  });
}

template <Write How, class To, class From>
KASAM_INLINE void copy_elements(Strided<To> to, Strided<From> from, int64_t rows, int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) {
    KASAM_UNROLL_BY_4
    for (int64_t r = 0; r < rows; ++r) put_one<How>(to(r, c), from(r, c));
  }
}

// From rows that are contiguous to columns that are.
template <Write How>
void transpose(Tile to, Tile from, int64_t rows, int64_t columns) {
  const int64_t whole_rows = rows / kLanes * kLanes, whole_columns = columns / 4 * 4;
  // Blocks of a cache line each way use up both sides' lines while they are at hand.
  constexpr int64_t kLine = std::max<int64_t>(kLanes, 64 / sizeof(Real));
  const auto block = [&](int64_t first_row, int64_t first_column) KASAM_LAMBDA {
    const int64_t last_row = std::min(whole_rows, first_row + kLine);
    const int64_t last_column = std::min(whole_columns, first_column + kLine);
    for (int64_t r = first_row; r < last_row; r += kLanes) {
      for (int64_t c = first_column; c < last_column; c += 4) {
        Vec v[4];
        const Real* source = from.data + r * from.row + c;
        load_quads(v, [&](int lane) KASAM_LAMBDA { return source + lane * from.row; });
        KASAM_UNROLL
        for (int j = 0; j < 4; ++j) put<How>(to.data + (c + j) * to.column + r, v[j]);
      }
    }
  };
  for (int64_t r = 0; r < whole_rows; r += kLine) {
    for (int64_t c = 0; c < whole_columns; c += kLine) block(r, c);
  }
  copy_elements<How>(to.at(0, whole_columns), from.at(0, whole_columns), whole_rows,
                     columns - whole_columns);
  copy_elements<How>(to.at(whole_rows, 0).transposed(), from.at(whole_rows, 0).transposed(),
                     columns, rows - whole_rows);
}

template <Write How = Write::kAssign, class To, class From>
void copy_matrix(Strided<To> to, Strided<From> from, int64_t rows, int64_t columns) {
  // Turn the matrix so that the source runs along its columns, if it runs along anything.
  const bool along_rows = from.column == 1 || (from.column == 0 && to.column == 1);
  if (columns == 1 || (rows > 1 && !along_rows && (from.row == 1 || to.row == 1))) {
    to = to.transposed(), from = from.transposed();
    std::swap(rows, columns);
  }
  if constexpr (!std::is_same_v<To, From> && How == Write::kAssign) {
    // Short rows convert as one long one if their 16-bit side has no gaps.
    constexpr bool kWidens = std::is_same_v<To, Real>;
    const bool gapless =
        kWidens ? from.row == columns && from.column == 1 : to.row == columns && to.column == 1;
    if (gapless && columns < 4 * kLanes && columns % kLanes && rows > 4) {
      Real buffer[4 * kLanes * 32];
      const Tile between{buffer, columns, 1};
      return for_blocks({0, rows}, std::size(buffer) / columns / kLanes * kLanes, [&](Range r) {
        if constexpr (kWidens) {
          convert_row<How>(buffer, &from(r.begin, 0), r.size() * columns);
          copy_matrix(to.at(r.begin, 0), between, r.size(), columns);
        } else {
          copy_matrix(between, from.at(r.begin, 0), r.size(), columns);
          convert_row<How>(&to(r.begin, 0), buffer, r.size() * columns);
        }
      });
    }
  }
  if (from.column == 1 && to.column == 1) {
    copy_contiguous<How>(to, from, rows, columns);
  } else if (from.column == 0 && to.column == 1) {
    for (int64_t r = 0; r < rows; ++r) {
      const From value = from(r, 0);
      for (int64_t c = 0; c < columns; ++c) put_one<How>(to.data[r * to.row + c], value);
    }
  } else if (from.column != 1 || to.row != 1 || rows < 4) {
    copy_elements<How>(to.transposed(), from.transposed(), columns, rows);
  } else if constexpr (std::is_same_v<To, From>) {
    transpose<How>(to, from, rows, columns);
  } else {
    // Convert on the side where the 16-bit values are contiguous.
    constexpr int64_t kSide = 32;
    Real buffer[kSide * kSide];
    const Tile between = std::is_same_v<To, Real> ? Tile{buffer, kSide, 1} : Tile{buffer, 1, kSide};
    for_blocks({0, rows}, kSide, [&](Range r) {
      for_blocks({0, columns}, kSide, [&](Range c) {
        copy_matrix(between, from.at(r.begin, c.begin), r.size(), c.size());
        copy_matrix<How>(to.at(r.begin, c.begin), between, r.size(), c.size());
      });
    });
  }
}

// Calls body(pointer) with the view's data as its own type.
template <class Body>
KASAM_INLINE void with_data(const View& view, Body body) {
  if constexpr (kIsFloat) {
    if (view.dtype == DType::kBFloat16) return body(static_cast<BFloat16*>(view.data));
    if (view.dtype == DType::kFloat16) return body(static_cast<Float16*>(view.data));
  }
  body(static_cast<Real*>(view.data));
}

template <class Body>
KASAM_INLINE void with_elements(const Region& region, Body body) {
  with_data(region.view, [&](auto* data) KASAM_LAMBDA {
    body(Strided<std::remove_pointer_t<decltype(data)>>{data + region.offset, region.row,
                                                        region.column});
  });
}

KASAM_INLINE void read(Tile to, const Region& from, int64_t rows, int64_t columns) {
  with_elements(from, [&](auto source) KASAM_LAMBDA { copy_matrix(to, source, rows, columns); });
}

// `read` for inner loops, with the usual case inline.
KASAM_INLINE void read_small(Tile to, const Region& from, int64_t rows, int64_t columns) {
  if (from.view.dtype != kRealType || from.column != 1 || to.column != 1)
    return read(to, from, rows, columns);
  copy_contiguous(to, Tile{static_cast<Real*>(from.view.data) + from.offset, from.row, 1}, rows,
                  columns);
}

KASAM_INLINE void write(const Region& to, Tile from, int64_t rows, int64_t columns) {
  with_elements(to, [&](auto target) KASAM_LAMBDA { copy_matrix(target, from, rows, columns); });
}

// For a region of Real: sums are never kept in 16 bits.
KASAM_INLINE void write(const Region& to, Tile from, int64_t rows, int64_t columns, Write how) {
  const Tile target{static_cast<Real*>(to.view.data) + to.offset, to.row, to.column};
  if (how == Write::kAdd) return copy_matrix<Write::kAdd>(target, from, rows, columns);
  copy_matrix(target, from, rows, columns);
}

inline void clear(Tile tile, int64_t rows, int64_t columns) {
  Real zero = 0;
  copy_matrix(tile, Tile{&zero, 0, 0}, rows, columns);
}

}  // namespace
}  // namespace kasam::cpu
