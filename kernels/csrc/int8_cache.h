// The int8 KV cache's number format, which int8_cache.py defines and explains.
#pragma once

#include <algorithm>

#include "arithmetic.h"

namespace baton {

constexpr int64_t mixed_dims(int64_t dim) { return dim & -dim; }

// The Hadamard transform of each run of mixed_dims: first within registers, then between them.
inline void hadamard(float* x, int64_t dim) {
  const int64_t run = mixed_dims(dim);
  for (int64_t i = 0; i < dim; i += kWidth) {
    Reg mixed = load_first(x + i, dim - i);
    BATON_UNROLL for (int half = 1; half < kWidth; half *= 2) {
      Reg partners, signs;
      BATON_UNROLL for (int lane = 0; lane < kWidth; ++lane) {
        partners[lane] = mixed[lane ^ half];
        signs[lane] = lane & half ? -1 : 1;
      }
      if (half < run) mixed = partners + mixed * signs;
    }
    store_first(x + i, dim - i, mixed);
  }
  for (int64_t half = kWidth; half < run; half *= 2) {
    for (int64_t i = 0; i < dim; i += kWidth) {
      if (i & half) continue;
      const Reg low = load(x + i);
      const Reg high = load(x + i + half);
      store(x + i, low + high);
      store(x + i + half, low - high);
    }
  }
}

// Turns one token's key or value into codes, for which it calls emit(i, code), and returns their scale.
template <class Emit>
BATON_INLINE float encode(float* x, int64_t dim, Emit emit) {
  Reg peaks{};
  for (int64_t i = 0; i < dim; i += kWidth) {
    const Reg size = Reg(Bits(load_first(x + i, dim - i)) & 0x7fffffff);
    peaks = size > peaks ? size : peaks;
  }
  float lanes[kWidth];
  store(lanes, peaks);
  // No code stands for NaN, so the scale does.
  const float scale = all_finite(x, dim) ? std::max(largest(lanes, kWidth) * (1.f / 127), 0x1p-64f) : kNan;
  for (int64_t i = 0; i < dim; ++i) x[i] = x[i] / scale + kRounder;
  for (int64_t i = 0; i < dim; ++i) emit(i, int8_t(bit_cast<uint32_t>(x[i])));
  return scale;
}

}  // namespace baton
