// Copies whole blocks between the pool's layout (Paged, in attention.h) and the canonical order of KV transfer.
#pragma once

#include <algorithm>

#include "simd.h"

namespace baton {

// Interleaving an array's halves rotates the bits of each index by one, so four rounds swap row and column.
// Compilers turn a round into vector shuffles, on any instruction set.
template <class T>
BATON_INLINE void transpose(T* square) {
  constexpr int kHalf = kLanes * kLanes / 2;
  const auto interleave = [](const T* __restrict from, T* __restrict to) {
    for (int i = 0; i < kHalf; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[kHalf + i];
  };
  alignas(64) T other[2 * kHalf];
  for (int pair = 0; pair < 2; ++pair) interleave(square, other), interleave(other, square);
}

// A task is one head of one layer of one block. Numbers are moved as bits.
struct MoveBlocks {
  void* pool;  // [layers][heads][pool_blocks], from the first layer that moves
  int64_t item_bytes, pool_blocks, layers, heads, head_dim;
  const int32_t* blocks;
  int64_t count;
  void* kv;  // [count][layers][key, value][heads][token][head_dim]
  int64_t inward;

  int64_t tasks() const { return count * layers * heads; }

  void run(int64_t task) const { item_bytes == 2 ? move<uint16_t>(task) : move<uint32_t>(task); }

  // The pool holds 16 dimensions of 16 tokens together: a square. A head has this many for keys, then for values.
  int64_t squares() const { return ceil_div(head_dim, kLanes); }

  template <class T>
  T* in_pool(int64_t task) const {
    const int64_t place = task % (layers * heads) * pool_blocks + blocks[task / (layers * heads)];
    return static_cast<T*>(pool) + place * 2 * squares() * kLanes * kLanes;
  }

  template <class T>
  void move(int64_t task) const {
    T* square = in_pool<T>(task);
    const T* ahead = in_pool<T>(std::min(task + 1, tasks() - 1));  // on another page, where no processor looks
    for (int64_t part = 0; part < 2; ++part) {
      T* rows = static_cast<T*>(kv) + ((task / heads * 2 + part) * heads + task % heads) * kLanes * head_dim;
      for (int64_t dim = 0; dim < head_dim; dim += kLanes, square += kLanes * kLanes, ahead += kLanes * kLanes) {
        for (size_t i = 0; i < kLanes * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(ahead + i);
        if (head_dim - dim >= kLanes) {
          move_square(square, rows + dim, kLanes, part == 0);
        } else {
          move_square(square, rows + dim, head_dim - dim, part == 0);
        }
      }
    }
  }

  // Keys are stored [dimension][token] and values [token][dimension]. Dimensions past `width` are zero in the pool.
  template <class T>
  BATON_INLINE void move_square(T* square, T* rows, int64_t width, bool is_key) const {
    alignas(64) T held[kLanes * kLanes];
    const int64_t stride = head_dim;
    if (inward) {
      if (width < kLanes) std::memset(held, 0, sizeof held);
      for (int token = 0; token < kLanes; ++token)
        std::memcpy(held + token * kLanes, rows + token * stride, width * sizeof(T));
      if (is_key) transpose(held);
      copy_square(square, held);
    } else {
      copy_square(held, square);
      if (is_key) transpose(held);
      for (int token = 0; token < kLanes; ++token)
        std::memcpy(rows + token * stride, held + token * kLanes, width * sizeof(T));
    }
  }

  // Row by row, since one memcpy of this size becomes a string instruction, which is slow to start.
  template <class T>
  static BATON_INLINE void copy_square(T* to, const T* from) {
    BATON_UNROLL for (int row = 0; row < kLanes; ++row)
      std::memcpy(to + row * kLanes, from + row * kLanes, kLanes * sizeof(T));
  }
};

}  // namespace baton
