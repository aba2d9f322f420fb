// Kernels that treat each row of activations on its own.
#pragma once

#include <algorithm>

#include "arithmetic.h"
#include "signature.h"

namespace baton {

// Turns an operation that has a row() into a kernel whose tasks take a few rows each.
template <class Op>
struct Rowwise {
  Op op;

  static constexpr int64_t kTaskRows = 8;

  void describe(Signature& signature) const { op.describe(signature); }

  int64_t tasks() const { return ceil_div(*op.rows, kTaskRows); }

  void run(int64_t task) const {
    const int64_t end = std::min<int64_t>((task + 1) * kTaskRows, *op.rows);
    for (int64_t row = task * kTaskRows; row < end; ++row) op.row(row);
  }
};

// Root-mean-square normalisation, or with a bias, layer normalisation.
struct Normaliser {
  Nullable<const float> weight;  // [width]; null if nothing is to be normalised
  Nullable<const float> bias;    // [width]
  double epsilon;
  BATON_FIELDS(weight, bias, epsilon)

  // `residual`, if not null, is added to the result.
  void apply(const float* in, int64_t width, const float* residual, float* out) const {
    const float mean = bias ? sum(width, [&](int64_t i) { return load_first(in + i, width - i); }) / float(width) : 0;
    const auto centred = [&](int64_t i) { return load_first(in + i, width - i, mean) - mean; };
    const float squares = sum(width, [&](int64_t i) { return centred(i) * centred(i); });
    const float scale = 1.f / __builtin_sqrtf(squares / float(width) + float(epsilon));
    for (int64_t i = 0; i < width; i += kWidth) {
      const int64_t left = width - i;
      Reg value = centred(i) * scale * load_first(weight + i, left);
      if (bias) value += load_first(bias + i, left);
      if (residual) value += load_first(residual + i, left);
      store_first(out + i, left, value);
    }
  }
};

struct Norm {
  const int32_t* rows;
  const float* x;  // [rows, width]
  Normaliser normaliser;
  int64_t width;
  Nullable<const float> residual;  // [rows, width]
  float* out;                      // [rows, width]
  BATON_FIELDS(rows, x, normaliser, width, residual, out)

  void row(int64_t row) const {
    normaliser.apply(x + row * width, width, residual ? residual + row * width : nullptr, out + row * width);
  }
};

// Applies silu or gelu to each row. If gated, it applies it to the row's first half, and multiplies by the second half.
struct Activate {
  const int32_t* rows;
  const float* x;  // [rows, width], or twice as wide if gated
  int64_t width;
  Flag gelu;
  Flag gated;
  float* out;  // [rows, width]
  BATON_FIELDS(rows, x, width, gelu, gated, out)

  void row(int64_t row) const {
    const float* in = x + row * (1 + gated) * width;
    for (int64_t i = 0; i < width; i += kWidth) {
      const int64_t left = width - i;
      const Reg input = load_first(in + i, left);
      // gelu's tanh form is a sigmoid too: (1 + tanh u) / 2 = sigmoid(2u).
      const Reg value = times_sigmoid(input, gelu ? 1.59576912f * input * (1.f + 0.044715f * input * input) : input);
      store_first(out + row * width + i, left, gated ? value * load_first(in + width + i, left) : value);
    }
  }
};

// Computes cap * tanh(x / cap) in place, since logits are the largest of all buffers.
struct SoftCap {
  const int32_t* rows;
  float* x;  // [rows, width]
  int64_t width;
  double cap;
  BATON_FIELDS(rows, x, width, cap)

  void row(int64_t row) const {
    float* values = x + row * width;
    for (int64_t i = 0; i < width; i += kWidth) {
      store_first(values + i, width - i, soft_cap(load_first(values + i, width - i), float(cap)));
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
  BATON_FIELDS(rows, x, indices, width, out)

  void row(int64_t row) const { std::copy_n(x + indices[row] * width, width, out + row * width); }
};

}  // namespace baton
