// The paged KV cache: rotating and storing keys, and attending to them in place.
#pragma once

#include <algorithm>
#include <vector>

#include "arithmetic.h"
#include "int8_cache.h"
#include "rowwise.h"
#include "signature.h"
#include "tile.h"

namespace baton {

// A block holds as many tokens as a panel has columns, so its keys are a panel.
constexpr int64_t kBlockTokens = kLanes;

template <class T>
constexpr bool kScaled = std::is_same_v<T, int8_t>;

// One layer's KV cache, with the position and the block table of each row of a step.
struct Paged {
  const int32_t* positions;     // [rows]
  const int32_t* table_starts;  // [rows], where the row's sequence begins in block_tables
  const int32_t* block_tables;
  // [kv_heads][blocks], each holding keys [padded_dim][token], then values [padded_dim / 16][token][16].
  // In int8, the keys' scales [token] and the values' follow, as floats.
  KvTensor cache;
  int64_t blocks;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  BATON_FIELDS(positions, table_starts, block_tables, cache, blocks, heads, kv_heads, head_dim)

  int64_t padded_dim() const { return whole_lanes(head_dim); }
  int64_t values_offset() const { return padded_dim() * kBlockTokens; }
  int64_t scales_offset() const { return 2 * values_offset(); }

  // Where a slot's dimension i lies, from the start of the keys or of the values.
  static int64_t key_at(int64_t slot, int64_t i) { return i * kBlockTokens + slot; }
  static int64_t value_at(int64_t slot, int64_t i) { return (i / kLanes * kBlockTokens + slot) * kLanes + i % kLanes; }

  template <class T>
  T* block(int64_t row, int64_t kv_head, int64_t position) const {
    const int64_t id = block_tables[table_starts[row] + position / kBlockTokens];
    const int64_t size = scales_offset() + kScaled<T> * 2 * kBlockTokens * sizeof(float);
    return static_cast<T*>(cache.data) + (kv_head * blocks + id) * size;
  }

  // Calls body(T{}) with the type of the cache's numbers.
  template <class Body>
  BATON_INLINE void with_type(Body body) const {
    if (cache.storage == Storage::int8) return body(int8_t{});
    if (cache.storage == Storage::f16) return body(F16{});
    body(float{});
  }
};

// Normalises queries and keys if the model does, rotates them by their position, and stores keys and values.
struct RopeStore {
  const int32_t* rows;
  const float* qkv;                // [rows, heads + 2 * kv_heads, head_dim]
  Nullable<const float> rotation;  // [position, rotated]: cosines, then sines
  int64_t rotated;                 // how many of a head's first dimensions are rotated
  Normaliser query_norm;
  Normaliser key_norm;
  Paged paged;
  float* queries;  // [rows, heads, head_dim]
  BATON_FIELDS(rows, qkv, rotation, rotated, query_norm, key_norm, paged, queries)

  void row(int64_t row) const {
    paged.with_type([&](auto type) { write<decltype(type)>(row); });
  }

  template <class T>
  void write(int64_t row) const {
    const int64_t dim = paged.head_dim;
    const int64_t position = paged.positions[row];
    const float* in = qkv + row * (paged.heads + 2 * paged.kv_heads) * dim;
    for (int64_t head = 0; head < paged.heads; ++head, in += dim) {
      float* query = queries + (row * paged.heads + head) * dim;
      rotate(in, query_norm, position, [&](int64_t i, float x) { query[i] = x; });
      if constexpr (kScaled<T>) {
        hadamard(query, dim);
        std::transform(query, query + dim, query, [share = 1.f / mixed_dims(dim)](float x) { return x * share; });
      }
    }
    for (int64_t head = 0; head < paged.kv_heads; ++head, in += dim) {
      store_kv(paged.block<T>(row, head, position), position, in, in + paged.kv_heads * dim);
    }
  }

  template <class T>
  BATON_INLINE void store_kv(T* block, int64_t position, const float* key, const float* value) const {
    const int64_t dim = paged.head_dim;
    const int64_t slot = position % kBlockTokens;
    rotate(key, key_norm, position, [&](int64_t i, float x) { put(block + Paged::key_at(slot, i), x); });
    T* values = block + paged.values_offset();
    for (int64_t i = 0; i < dim; ++i) put(values + Paged::value_at(slot, i), value[i]);
  }

  void store_kv(int8_t* block, int64_t position, const float* key, const float* value) const {
    const int64_t dim = paged.head_dim;
    const int64_t slot = position % kBlockTokens;
    thread_local std::vector<float> buffer;
    buffer.resize(dim);
    float* x = buffer.data();
    float* key_scales = reinterpret_cast<float*>(block + paged.scales_offset());
    rotate(key, key_norm, position, [&](int64_t i, float number) { x[i] = saturate(number); });
    hadamard(x, dim);
    key_scales[slot] = encode(x, dim, [&](int64_t i, int8_t code) { block[Paged::key_at(slot, i)] = code; });
    int8_t* values = block + paged.values_offset();
    float* value_scales = key_scales + kBlockTokens;
    std::transform(value, value + dim, x, [](float number) { return saturate(number); });
    value_scales[slot] = encode(x, dim, [&](int64_t i, int8_t code) { values[Paged::value_at(slot, i)] = code; });
  }

  template <class Emit>
  BATON_INLINE void rotate(const float* x, const Normaliser& norm, int64_t position, Emit emit) const {
    if (norm.weight) {
      thread_local std::vector<float> normalised;
      normalised.resize(paged.head_dim);
      norm.apply(x, paged.head_dim, nullptr, normalised.data());
      x = normalised.data();
    }
    const int64_t half = rotated / 2;
    const float* cos = rotation + position * rotated;
    const float* sin = cos + half;
    for (int64_t i = 0; i < half; ++i) emit(i, x[i] * cos[i] - x[half + i] * sin[i]);
    for (int64_t i = 0; i < half; ++i) emit(half + i, x[half + i] * cos[i] + x[i] * sin[i]);
    for (int64_t i = rotated; i < paged.head_dim; ++i) emit(i, x[i]);
  }
};

// Causal attention. The context is cut into spans at fixed absolute positions; each span gets a
// softmax of its own and they merge in order, so chunking and batching cannot change a result.
struct Attend {
  const int32_t* rows;
  const float* queries;  // [rows, heads, head_dim]
  Paged paged;
  double scale;
  double cap;      // the soft cap on scores, or 0 for none
  int64_t window;  // how many positions a row sees, its own included; 0 for all
  float* out;      // [rows, heads, head_dim]
  BATON_FIELDS(rows, queries, paged, scale, cap, window, out)

  static constexpr int64_t kSpan = 256;
  static constexpr int64_t kPanelSize = kBlockTokens * kLanes;
  static constexpr int64_t kAheadBlocks = 4;

  // One query head of one row, and its softmax so far.
  struct Query {
    int64_t context;  // its position, plus one
    float peak;       // the highest score so far
    float mass;       // the sum of e^(score - peak) so far
    float* out;
  };

  int64_t first_seen(int64_t context) const { return window ? std::max<int64_t>(0, context - window) : 0; }

  int64_t tasks() const { return *rows * paged.kv_heads; }

  // Rows of one sequence and block go together, so that keys are fetched once for them all.
  bool joins_previous(int64_t row) const {
    return row > 0 && paged.table_starts[row] == paged.table_starts[row - 1] &&
           paged.positions[row] == paged.positions[row - 1] + 1 && paged.positions[row] % kBlockTokens;
  }

  void run(int64_t task) const {
    const int64_t row = task % *rows;
    const int64_t kv_head = task / *rows;
    if (joins_previous(row)) return;
    int64_t end = row + 1;
    while (end < *rows && joins_previous(end)) ++end;
    paged.with_type([&](auto type) { attend<decltype(type)>(row, end, kv_head); });
  }

  template <class T>
  void attend(int64_t first_row, int64_t end_row, int64_t kv_head) const {
    const int64_t dim = paged.head_dim;
    const int64_t group = paged.heads / paged.kv_heads;
    const int64_t count = (end_row - first_row) * group;
    thread_local std::vector<Query> states;
    thread_local std::vector<float> scaled;  // [count, head_dim]
    states.resize(count);
    scaled.resize(count * dim);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = first_row + i / group;
      const int64_t at = (row * paged.heads + kv_head * group + i % group) * dim;
      states[i] = {paged.positions[row] + 1, -kInfinity, 0, out + at};
      std::fill_n(out + at, dim, 0.f);
      std::transform(queries + at, queries + at + dim, &scaled[i * dim], [s = float(scale)](float q) { return q * s; });
    }

    const int64_t context = states.back().context;
    // Work begins at the first block that any row of this block could see, whichever of them are in the step.
    const int64_t first = first_seen((context - 1) / kBlockTokens * kBlockTokens + 1) / kBlockTokens * kBlockTokens;
    for (int64_t start = first / kSpan * kSpan; start < context; start += kSpan) {
      // The prefetcher needs these in the order of reading: the span's keys, its values, and the keys that come next.
      const T* blocks[2 * kSpan / kBlockTokens + kAheadBlocks];
      const int64_t length = ceil_div(std::min(kSpan, context - start), kBlockTokens);  // in blocks
      for (int64_t i = 0; i < length + kAheadBlocks; ++i) {
        const T* block = paged.block<T>(first_row, kv_head, std::min(start + i * kBlockTokens, context - 1));
        if (i < length) blocks[i] = block;
        blocks[length + i] = i < length ? block + paged.values_offset() : block;
      }
      const int64_t skipped = std::max<int64_t>(0, first - start);
      for (int64_t i = 0; i < count; i += kTileRows) {
        with_constant<kTileRows>(count - i, [&](auto height) {
          span<T, decltype(height)::value>(&states[i], &scaled[i * dim], blocks, length, start, skipped);
        });
      }
    }
    for (const Query& query : states) {
      std::transform(query.out, query.out + dim, query.out, [mass = query.mass](float x) { return x / mass; });
    }
  }

  // Adds one span to the softmax of Rows queries that share a block. It leaves out the first `skipped` positions.
  template <class T, int Rows>
  __attribute__((noinline)) void span(Query* states, const float* scaled, const T* const* blocks, int64_t length,
                                      int64_t start, int64_t skipped) const {
    int64_t seen[Rows];
    for (int row = 0; row < Rows; ++row) seen[row] = std::min(kSpan, states[row].context - start);

    alignas(64) float weights[Rows][kSpan];
    across_panels<tile_panels(Rows)>(skipped / kBlockTokens, length, [&](int64_t i, auto count) {
      score<T, Rows, decltype(count)::value>(scaled, blocks + i, &weights[0][i * kBlockTokens]);
    });

    float old_factor[Rows], new_factor[Rows];  // these rescale the earlier spans' sums and this span's
    for (int row = 0; row < Rows; ++row) {
      float* scores = weights[row];
      for (int64_t i = skipped; cap && i < seen[row]; i += kWidth) {
        store(scores + i, soft_cap(load(scores + i), float(cap)));
      }
      // What has left the window gets a weight of 0. That is safe: unlike later slots, it has been written.
      std::fill_n(scores, std::clamp<int64_t>(first_seen(states[row].context) - start, 0, kSpan), -kInfinity);
      update_softmax(scores, seen[row], states[row], old_factor[row], new_factor[row]);
      if constexpr (kScaled<T>) {  // a stale scale spoils only a weight that is never read
        for (int64_t i = skipped; i < seen[row]; i += kWidth) {
          store(scores + i, load(scores + i) * load(value_scales(blocks[i / kBlockTokens]) + i % kBlockTokens));
        }
      }
    }

    across_panels<tile_panels(Rows)>(0, ceil_div(paged.head_dim, kLanes), [&](int64_t panel, auto count) {
      constexpr int kPanels = decltype(count)::value;
      const auto values_at = [&](int64_t at) { return blocks[length + at / kBlockTokens] + panel * kPanelSize; };
      Tile<Rows, kPanels> common{};
      for (int64_t at = skipped; at < seen[0]; at += kBlockTokens) {
        const int64_t depth = std::min(kBlockTokens, seen[0] - at);
        const T* values = values_at(at);
        const T* ahead = values_at(at + kAheadBlocks * kBlockTokens);
        common.accumulate(&weights[0][at], kSpan, values, kPanelSize, depth, ahead - values);
      }
      float sums[Rows][kPanels * kLanes];
      common.each([&](Reg sum, int row, int lane) { store(&sums[row][lane], sum); });

      // Later rows see a few positions more. A masked slot may hold NaN, so it is never touched.
      const T* last = values_at(seen[0] - 1) + seen[0] % kBlockTokens * kLanes;
      for (int row = 0; row < Rows; ++row) {
        Tile<1, kPanels> rest;
        rest.each([&](Reg& sum, int, int lane) { sum = load(&sums[row][lane]); });
        rest.accumulate(weights[row] + seen[0], 0, last, kPanelSize, seen[row] - seen[0], 0);
        rest.each([&](Reg sum, int, int lane) {
          float* to = states[row].out + panel * kLanes + lane;
          const int64_t left = paged.head_dim - panel * kLanes - lane;
          store_first(to, left, fma(sum, splat(new_factor[row]), load_first(to, left) * old_factor[row]));
        });
      }
    });
  }

  // Multiplies Rows queries by the keys of Blocks blocks. `scores` is [Rows, kSpan].
  template <class T, int Rows, int Blocks>
  BATON_INLINE void score(const float* scaled, const T* const* blocks, float* scores) const {
    if constexpr (kScaled<T>) {
      for (int block = 0; block < Blocks; ++block) {
        __builtin_prefetch(key_scales(blocks[block]));
        __builtin_prefetch(value_scales(blocks[block]));
      }
    }
    Tile<Rows, Blocks> tile{};
    const auto keys_of = [=](int block) { return blocks[block]; };
    const auto ahead_of = [=](int block) { return blocks[kAheadBlocks + block]; };
    tile.accumulate(scaled, paged.head_dim, paged.head_dim, keys_of, ahead_of);
    tile.each([&](Reg score, int row, int column) {
      if constexpr (kScaled<T>) score *= load(key_scales(blocks[column / kBlockTokens]) + column % kBlockTokens);
      store(scores + row * kSpan + column, score);
    });
  }

  const float* key_scales(const int8_t* block) const {
    return reinterpret_cast<const float*>(block + paged.scales_offset());
  }

  const float* value_scales(const int8_t* block) const { return key_scales(block) + kBlockTokens; }

  // Turns scores into unnormalised weights, and gives the factors that merge this span with the earlier ones.
  static BATON_INLINE void update_softmax(float* scores, int64_t seen, Query& query, float& old_factor,
                                          float& new_factor) {
    const int64_t padded = whole_lanes(seen);
    std::fill(scores + seen, scores + padded, -kInfinity);
    const float peak = largest(scores, padded);
    const float mass = sum(padded, [&](int64_t i) {
      const Reg score = load(scores + i);
      const Reg weight = score == score ? exp(score - peak) : score;  // exp would turn NaN into 0
      store(scores + i, weight);
      return weight;
    });
    const float decay = exp(-__builtin_fabsf(peak - query.peak));
    old_factor = peak > query.peak ? decay : 1.f;
    new_factor = peak > query.peak ? 1.f : decay;
    query.peak = std::max(peak, query.peak);
    query.mass = query.mass * old_factor + mass * new_factor;
  }
};

}  // namespace baton
