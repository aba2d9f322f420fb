// Vector registers of small integers. With simd.h, the only file that knows an instruction set.
#pragma once

#include "simd.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace baton {

// Two 16-bit numbers in each of a register's lanes.
using Pairs = int16_t __attribute__((vector_size(4 * kWidth)));
using UnsignedPairs = uint16_t __attribute__((vector_size(4 * kWidth)));

// Adds each lane's two products to its sum.
BATON_INLINE void add_dots(Ints& sums, Pairs a, Pairs b) {
#if defined(BATON_AVX2)
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // integers may be added in any order, and the compiler would pick one that spills
#elif defined(__SSE2__)
  sums += Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  BATON_UNROLL for (int i = 0; i < kWidth; ++i) sums[i] += a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
#endif
}

// kWidth unsigned numbers of 8 or 16 bits.
template <class T>
BATON_INLINE Bits widen(const T* from) {
#ifdef BATON_AVX2
  if constexpr (sizeof(T) == 1) return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
  return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  return Bits{from[0], from[1], from[2], from[3]};
#endif
}

}  // namespace baton
