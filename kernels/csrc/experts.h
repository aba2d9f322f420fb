// A mixture of experts. Rows are sorted by expert, so each expert's weights are read once for all its rows.
//
// A pair is a row and one of its experts. Routes in protocol.py describes the arrays.
#pragma once

#include <algorithm>
#include <numeric>

#include "sample.h"
#include "signature.h"
#include "tile.h"

namespace baton {

// Picks each row's experts. Their ids wait in `places` until Sort replaces them.
struct Route {
  const int32_t* rows;
  const float* scores;  // [rows, experts]
  int64_t experts;
  int64_t active;
  Flag renormalise;
  int32_t* places;  // [rows, active]
  float* shares;    // [rows, active]
  BATON_FIELDS(rows, scores, experts, active, renormalise, places, shares)

  void row(int64_t row) const {
    thread_local Candidates best;
    const float* x = scores + row * experts;
    likeliest(x, experts, active, best);
    best.resize(active, {-kInfinity, 0});  // scores that are NaN leave too few candidates
    float mass = 0;
    for (int64_t i = 0; i < active; ++i) {
      places[row * active + i] = best[i].token;
      shares[row * active + i] = exp(best[i].logit - best[0].logit);
      mass += shares[row * active + i];
    }
    if (!renormalise) mass = total_mass(x, experts, best[0].logit, 1);
    for (int64_t i = 0; i < active; ++i) shares[row * active + i] /= mass;
  }
};

// Sorts the pairs by expert, with a counting sort.
struct Sort {
  const int32_t* rows;
  int64_t experts;
  int64_t active;
  int32_t* places;
  int32_t* count;
  int32_t* sources;
  int32_t* starts;
  BATON_FIELDS(rows, experts, active, places, count, sources, starts)

  int64_t tasks() const { return 1; }

  void run(int64_t) const {
    *count = *rows * active;
    std::fill_n(starts, experts + 1, 0);
    for (int64_t pair = 0; pair < *count; ++pair) ++starts[places[pair]];
    std::partial_sum(starts, starts + experts + 1, starts);
    for (int64_t pair = *count - 1; pair >= 0; --pair) {
      places[pair] = --starts[places[pair]];
      sources[places[pair]] = pair / active;
    }
  }
};

// Runs Linear or PackedLinear on each expert's rows, with that expert's weights.
template <class Product>
struct ExpertLinear {
  Product linear;
  TensorList weights;     // [experts]
  const int32_t* starts;  // [experts + 1]
  int64_t experts;
  BATON_FIELDS(linear, weights, starts, experts)

  int64_t tasks_of(const Partition& partition, int64_t expert) const {
    return partition.count(starts[expert + 1] - starts[expert]);
  }

  int64_t tasks() const {
    const Partition partition = linear.partition();
    int64_t total = 0;
    for (int64_t expert = 0; expert < experts; ++expert) total += tasks_of(partition, expert);
    return total;
  }

  void run(int64_t task) const {
    const Partition partition = linear.partition();
    int64_t expert = 0;
    while (task >= tasks_of(partition, expert)) task -= tasks_of(partition, expert++);
    Product own = linear;
    own.use_weights(weights[expert]);
    own.run_within(starts[expert], starts[expert + 1], task);
  }
};

// Adds up each row's experts, best first, and then any residual.
struct Combine {
  const int32_t* rows;
  const float* x;  // [pairs, width]
  const int32_t* places;
  const float* shares;
  int64_t active;
  int64_t width;
  Nullable<const float> residual;  // [rows, width]
  float* out;                      // [rows, width]
  BATON_FIELDS(rows, x, places, shares, active, width, residual, out)

  void row(int64_t row) const {
    for (int64_t i = 0; i < width; i += kWidth) {
      const int64_t left = width - i;
      Reg total{};
      for (int64_t pair = row * active; pair < (row + 1) * active; ++pair) {
        total = fma(splat(shares[pair]), load_first(x + places[pair] * width + i, left), total);
      }
      if (residual) total += load_first(residual + row * width + i, left);
      store_first(out + row * width + i, left, total);
    }
  }
};

}  // namespace baton
