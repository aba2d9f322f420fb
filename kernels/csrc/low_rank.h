// Adds each row's adapter to a product. LowRank and Groups in protocol.py describe the arrays.
//
// A task takes a few rows of one slot through both factors of one part, so the step gains a single operation and the
// narrow product between the factors never leaves the thread.
#pragma once

#include <algorithm>
#include <vector>

#include "signature.h"
#include "tile.h"

namespace baton {

struct AddLowRank {
  const int32_t* order;
  const int32_t* starts;
  const float* x;        // [rows, depth]
  WeightTensor factors;  // [slots, parts, entry_size]: the panels of A, then those of B
  const int32_t* ranks;
  const int32_t* bounds;
  const float* scales;
  int64_t slots;
  int64_t parts;
  int64_t entry_size;
  int64_t depth;
  float* out;  // [rows, bounds[parts]]
  BATON_FIELDS(order, starts, x, factors, ranks, bounds, scales, slots, parts, entry_size, depth, out)

  static constexpr int64_t kRows = 4 * kTileRows;

  // An entry is one part of one slot's adapter.
  int64_t tasks_of(int64_t entry) const {
    return ranks[entry] ? ceil_div(starts[entry / parts + 1] - starts[entry / parts], kRows) : 0;
  }

  int64_t tasks() const {
    int64_t total = 0;
    for (int64_t entry = 0; entry < slots * parts; ++entry) total += tasks_of(entry);
    return total;
  }

  void run(int64_t task) const {
    int64_t entry = 0;
    while (task >= tasks_of(entry)) task -= tasks_of(entry++);
    const int64_t first = starts[entry / parts] + task * kRows;
    const int64_t end = std::min<int64_t>(first + kRows, starts[entry / parts + 1]);
    with_storage(factors.storage, [&](auto element) {
      for (int64_t at = first; at < end; at += kTileRows) {
        with_constant<kTileRows>(end - at, [&](auto height) {
          strip<decltype(element), decltype(height)::value>(entry, order + at);
        });
      }
    });
  }

  template <class T, int Rows>
  __attribute__((noinline)) void strip(int64_t entry, const int32_t* rows) const {
    const int64_t rank = ranks[entry];
    const int64_t padded = whole_lanes(rank);
    const int64_t first_column = bounds[entry % parts];
    const int64_t width = bounds[entry % parts + 1] - first_column;
    const T* a = static_cast<const T*>(factors.data) + entry * entry_size;
    const T* b = a + padded * depth;
    thread_local std::vector<float> scratch;
    scratch.resize(Rows * (depth + padded));
    float* inputs = scratch.data();
    float* narrow = inputs + Rows * depth;
    float* outputs[Rows];
    for (int row = 0; row < Rows; ++row) {
      std::copy_n(x + rows[row] * depth, depth, inputs + row * depth);
      outputs[row] = out + int64_t(rows[row]) * bounds[parts] + first_column;
    }

    const float scale = scales[entry];
    for (int64_t lane = 0; lane < padded; lane += kLanes) {
      Tile<Rows> tile{};
      tile.accumulate(inputs, depth, a + lane * depth, 0, depth, kAhead);
      tile.each([&](Reg sum, int row, int column) { store(narrow + row * padded + lane + column, sum * scale); });
    }
    for (int64_t lane = 0; lane < width; lane += kLanes) {
      Tile<Rows> tile{};
      tile.accumulate(narrow, padded, b + lane * rank, 0, rank, kAhead);
      tile.each([&](Reg sum, int row, int column) {
        float* to = outputs[row] + lane + column;
        store_first(to, width - lane - column, load_first(to, width - lane - column) + sum);
      });
    }
  }
};

}  // namespace baton
