// Kernels over a weight matrix, which is stored as panels: [columns / 16][depth][16].
// `columns` counts the product's outputs, and `depth` its inputs.
#pragma once

#include <algorithm>

#include "signature.h"
#include "tile.h"

namespace baton {

// out = x W^T, plus the bias and the residual where there are any.
struct Linear {
  const int32_t* rows;  // points at one number, the row count, so that each replay of a recording reads it anew
  const float* x;  // [rows, depth]
  WeightTensor panels;
  int64_t depth;
  int64_t columns;
  Nullable<const float> bias;      // [columns]
  Nullable<const float> residual;  // [rows, columns]
  float* out;                      // [rows, columns]
  int64_t threads;
  BATON_FIELDS(rows, x, panels, depth, columns, bias, residual, out, threads)

  Partition partition() const { return {*rows, columns, depth * (panels.storage == Storage::f32 ? 4 : 2), threads}; }
  int64_t tasks() const { return partition().count(*rows); }

  void run(int64_t task) const { run_within(0, *rows, task); }

  // This and `run_within` let ExpertLinear run the kernel once for each expert, on that expert's weights and rows.
  void use_weights(void* data) { panels.data = data; }

  // Runs one of the tasks that make up the rows from `begin` to `end`.
  void run_within(int64_t begin, int64_t end, int64_t task) const {
    const Partition tasks = partition();  // how the product is cut up; the method tasks() only counts the pieces
    const int64_t first_panel = tasks.first_panel(task);
    const int64_t end_panel = tasks.end_panel(task);
    const int64_t first_row = begin + tasks.first_row(task);
    const int64_t end_row = std::min(first_row + Partition::kRows, end);
    with_storage(panels.storage, [&](auto element) {
      for (int64_t row = first_row; row < end_row; row += kTileRows) {
        // This takes up to kTileRows rows at a time, with their number as the compile-time constant `height`.
        with_constant<kTileRows>(end_row - row, [&](auto height) {
          strip<decltype(element), decltype(height)::value>(row, first_panel, end_panel);
        });
      }
    });
  }

  // Computes one strip of the output: `Rows` rows, across the given panels. `Rows` is a tile's height, not `*rows`.
  template <class T, int Rows>
  void strip(int64_t row, int64_t panel, int64_t end_panel) const {
    across_panels<tile_panels(Rows)>(panel, end_panel, [&](int64_t first, auto count) {
      tile<T, Rows, decltype(count)::value>(row, first);
    });
  }

  template <class T, int Rows, int Panels>
  __attribute__((noinline)) void tile(int64_t first_row, int64_t panel) const {
    Tile<Rows, Panels> tile{};
    const T* weights = static_cast<const T*>(panels.data) + panel * depth * kLanes;
    tile.accumulate(x + first_row * depth, depth, weights, depth * kLanes, depth, kAhead);

    const int64_t first = panel * kLanes;
    const int64_t width = columns - first;  // all the columns that are left, which may be more than this tile's
    const int64_t stride = columns;
    const float* biases = bias ? bias + first : nullptr;
    const float* added = residual ? residual + first_row * stride + first : nullptr;
    float* to = out + first_row * stride + first;
    const auto finish = [=](Reg sum, int row, int column, int64_t left) BATON_INLINE_LAMBDA {
      if (biases) sum += load_first(biases + column, left);
      if (added) sum += load_first(added + row * stride + column, left);
      store_first(to + row * stride + column, left, sum);
    };
    if (width >= Panels * kLanes) {
      return tile.each([&](Reg sum, int row, int column) { finish(sum, row, column, kWidth); });
    }
    float sums[Rows][Panels * kLanes];
    tile.each([&](Reg sum, int row, int column) { store(&sums[row][column], sum); });
    for (int row = 0; row < Rows; ++row) {
      for (int at = 0; at < width; at += kWidth) finish(load(&sums[row][at]), row, at, width - at);
    }
  }
};

// out[row] = W[token_ids[row]] * scale, plus any residual. It reads panels, so a tied output head costs no second copy.
struct Embed {
  const int32_t* rows;  // points at the row count
  const int32_t* token_ids;
  WeightTensor panels;
  int64_t depth;
  double scale;
  Nullable<const float> residual;  // [rows, depth]
  float* out;                      // [rows, depth]
  BATON_FIELDS(rows, token_ids, panels, depth, scale, residual, out)

  int64_t tasks() const { return *rows; }

  void run(int64_t row) const {
    const int64_t panel = token_ids[row] / kLanes;
    const int64_t lane = token_ids[row] % kLanes;
    with_storage(panels.storage, [&](auto element) {
      const auto* weights = static_cast<const decltype(element)*>(panels.data) + panel * depth * kLanes;
      for (int64_t k = 0; k < depth; ++k) {
        const float value = load_part(weights + k * kLanes, lane / kWidth)[lane % kWidth] * float(scale);
        out[row * depth + k] = residual ? residual[row * depth + k] + value : value;
      }
    });
  }
};

// Lays a [columns, depth] matrix out as panels, with zeros past its last column.
struct Pack {
  WeightTensor matrix;
  int64_t depth;
  int64_t columns;
  WeightTensor panels;
  BATON_FIELDS(matrix, depth, columns, panels)

  int64_t tasks() const { return ceil_div(columns, kLanes); }

  void run(int64_t panel) const {
    with_storage(panels.storage, [&](auto element) {
      using T = decltype(element);
      const T* from = static_cast<const T*>(matrix.data) + panel * kLanes * depth;
      T* to = static_cast<T*>(panels.data) + panel * kLanes * depth;
      for (int64_t start = 0; start < depth; start += 64) {  // this much of each row stays in the L1 cache
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const int64_t slot = std::is_same_v<T, BF16> ? lane % 8 * 2 + lane / 8 : lane;  // see load_part
          const bool live = panel * kLanes + lane < columns;
          for (int64_t k = start; k < std::min(start + 64, depth); ++k) {
            to[k * kLanes + slot] = live ? from[lane * depth + k] : T{};
          }
        }
      }
    });
  }
};

}  // namespace baton
