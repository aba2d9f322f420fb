// The register tile under every matrix product: linear layers and both halves of attention.
//
// Each output is one chain of multiply-adds in the order of k. A tile's shape decides only which
// chains advance together, so a row's result is the same alone and in any batch.
#pragma once

#include <type_traits>

#include "simd.h"

namespace baton {

// 6 rows of 2 registers, 2 of weights and 1 of input fill 15 of AVX2's 16.
constexpr int kTileRows = 6;

// Rows x Panels sums, a panel being kLanes columns.
template <int Rows, int Panels = 1>
struct Tile {
  Reg sums[Rows][Panels * kParts];

  // Calls body(sum, row, column) for each register.
  template <class Body>
  BATON_INLINE void each(Body body) {
    BATON_UNROLL for (int row = 0; row < Rows; ++row) {
      BATON_UNROLL for (int i = 0; i < Panels * kParts; ++i) body(sums[row][i], row, i * kWidth);
    }
  }

  // sums[row][panel] += x[row * x_stride + k] * w[panel * panel_stride + k * kLanes], for k < depth.
  // Meanwhile fetches the weights that lie `ahead` elements further on.
  template <class T>
  BATON_INLINE void accumulate(const float* x, int64_t x_stride, const T* w, int64_t panel_stride,
                               int64_t depth, int64_t ahead) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k, w += kLanes) {
      Reg weights[Panels * kParts];
      BATON_UNROLL for (int i = 0; i < Panels * kParts; ++i) {
        const T* panel = w + i / kParts * panel_stride;
        if (i % kParts == 0) __builtin_prefetch(panel + ahead);
        weights[i] = load_part(panel, i % kParts);
      }
      BATON_UNROLL for (int row = 0; row < Rows; ++row) {
        const Reg input = splat(x[row * x_stride + k]);
        BATON_UNROLL for (int i = 0; i < Panels * kParts; ++i) {
          sums[row][i] = fma(input, weights[i], sums[row][i]);
        }
      }
    }
  }
};

// Calls body with min(count, Most) as a compile-time constant.
template <int Most, class Body>
BATON_INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace baton
