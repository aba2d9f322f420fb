// Kernels that treat each row of activations on its own.
#pragma once

#include <algorithm>

#include "arithmetic.h"

namespace baton {

// Makes an operation's row() into tasks of a few rows.
template <class Op>
struct Rowwise {
  Op op;

  static constexpr int64_t kTaskRows = 8;

  int64_t tasks() const { return ceil_div(*op.rows, kTaskRows); }

  void run(int64_t task) const {
    const int64_t end = std::min<int64_t>((task + 1) * kTaskRows, *op.rows);
    for (int64_t row = task * kTaskRows; row < end; ++row) op.row(row);
  }
};

// Root-mean-square normalisation.
struct Norm {
  const int32_t* rows;
  const float* x;       // [rows, width]
  const float* weight;  // [width]
  int64_t width;
  double epsilon;
  float* out;           // [rows, width]

  void row(int64_t row) const {
    const float* in = x + row * width;
    const float squares = sum(width, [&](int64_t i) {
      const Reg value = load_first(in + i, width - i);
      return value * value;
    });
    const float scale = 1.f / __builtin_sqrtf(squares / float(width) + float(epsilon));
    for (int64_t i = 0; i < width; i += kWidth) {
      const int64_t left = width - i;
      store_first(out + row * width + i, left, load_first(in + i, left) * scale * load_first(weight + i, left));
    }
  }
};

// silu(gate) * up.
struct Gate {
  const int32_t* rows;
  const float* x;  // [rows, 2 * width]: gate, then up
  int64_t width;
  float* out;      // [rows, width]

  void row(int64_t row) const {
    const float* in = x + row * 2 * width;
    for (int64_t i = 0; i < width; i += kWidth) {
      const int64_t left = width - i;
      const Reg gate = load_first(in + i, left), up = load_first(in + width + i, left);
      const Reg decay = exp(gate < 0.f ? gate : -gate);  // never overflows, whatever the sign
      store_first(out + row * width + i, left, (gate < 0.f ? gate * decay : gate) / (1.f + decay) * up);
    }
  }
};

// out[row] = x[indices[row]].
struct Select {
  const int32_t* rows;
  const float* x;
  const int32_t* indices;
  int64_t width;
  float* out;

  void row(int64_t row) const { std::copy_n(x + indices[row] * width, width, out + row * width); }
};

}  // namespace baton
