// Kernels over quantized weights: integer dot products, with a float scale for each group.
//
// Activations are rounded to 16-bit levels, with a scale for each subgroup of a row. Eight bits would be a little
// faster, but small models have outlier activations, which would leave their neighbours no precision. A subgroup's
// sum is an exact integer, and the subgroups are added in order, so a row's result does not depend on its batch.
#pragma once

#include <algorithm>

#include "arithmetic.h"
#include "integers.h"
#include "signature.h"
#include "tile.h"

namespace baton {

// How many consecutive inputs a kernel takes at a time. A weight's group is a whole number of subgroups.
constexpr int64_t kSubgroup = 32;

// Quantizes activations to 16-bit levels. A code times a level, summed over a subgroup, stays below 2^29.
struct Round {
  const int32_t* rows;
  const float* x;                 // [rows, depth]
  Nullable<const int32_t> order;  // [depth]: the input that each of the weight's codes multiplies
  int64_t depth;
  int16_t* levels;  // [rows, subgroups, kSubgroup]
  float* x_scales;  // [rows, subgroups]: an activation is its level times its subgroup's scale
  BATON_FIELDS(rows, x, order, depth, levels, x_scales)

  void row(int64_t row) const {
    const int64_t subgroups = ceil_div(depth, kSubgroup);
    for (int64_t subgroup = 0; subgroup < subgroups; ++subgroup) {
      const int64_t first = subgroup * kSubgroup;
      const int64_t count = std::min(kSubgroup, depth - first);
      const float* in = x + row * depth + first;
      float gathered[kSubgroup];
      if (order || count < kSubgroup) {
        for (int64_t k = 0; k < kSubgroup; ++k) {
          if (k >= count) {
            gathered[k] = 0;
          } else {
            gathered[k] = order ? x[row * depth + order[first + k]] : in[k];
          }
        }
        in = gathered;
      }
      float sizes[kSubgroup];
      for (int64_t k = 0; k < kSubgroup; ++k) sizes[k] = __builtin_fabsf(in[k]);
      const float peak = std::max(largest(sizes, kSubgroup), 1e-30f);
      const float gain = 32767.f / peak;
      // No level can stand for NaN, so the scale becomes NaN if an input is not finite.
      const float nan_or_zero = sum(kSubgroup, [&](int64_t k) { return load(in + k) * 0.f; });
      x_scales[row * subgroups + subgroup] = peak / 32767.f + nan_or_zero;
      int16_t* out = levels + (row * subgroups + subgroup) * kSubgroup;
      for (int64_t k = 0; k < kSubgroup; ++k) out[k] = int16_t(bit_cast<uint32_t>(in[k] * gain + kRounder));
    }
  }
};

// A weight as Packing in quantized.py lays it out, with each part turned into panels:
// [columns / 16][words or groups][16].
struct Packed {
  const uint8_t* data;
  int64_t bits;
  int64_t subgroups_per_group;
  Storage scale_storage;
  int64_t scales_at;  // an offset in bytes
  int64_t zeros_at;   // an offset in bytes, or 0 if the weight has no zero points
  int64_t depth;
  int64_t columns;
  BATON_FIELDS(data, bits, subgroups_per_group, scale_storage, scales_at, zeros_at, depth, columns)

  int64_t subgroups() const { return ceil_div(depth, kSubgroup); }
  int64_t groups() const { return ceil_div(subgroups(), subgroups_per_group); }

  const uint32_t* words(int64_t panel) const {
    const int64_t words_per_column = subgroups() * bits;  // a subgroup fills `bits` words
    return reinterpret_cast<const uint32_t*>(data) + panel * words_per_column * kLanes;
  }

  // `at` counts groups, over all panels.
  BATON_INLINE Reg scale(int64_t at, int part) const {
    const int64_t index = at * kLanes + part * kWidth;
    if (scale_storage == Storage::f16) return load(reinterpret_cast<const F16*>(data + scales_at) + index);
    if (scale_storage == Storage::f32) return load(reinterpret_cast<const float*>(data + scales_at) + index);
    return Reg(widen(reinterpret_cast<const uint16_t*>(data + scales_at) + index) << 16);
  }

  // Returns a group's zero points, each in both halves of its lane.
  BATON_INLINE Pairs zero(int64_t at, int part) const {
    const Bits zero = zeros_at ? widen(data + zeros_at + at * kLanes + part * kWidth) : Bits{} + (1u << (bits - 1));
    return Pairs(zero | zero << 16);
  }

  // Returns the codes of a subgroup's inputs 2 * pair and 2 * pair + 1, in the order that add_dots takes.
  template <int Width>
  static BATON_INLINE Pairs codes(const uint32_t* subgroup, int pair, int part) {
    constexpr int kPairs = 16 / Width;  // how many pairs a word holds
    const auto word = arranged(read<UnsignedPairs>(subgroup + pair / kPairs * kLanes + part * kWidth));
    const UnsignedPairs shifted = word >> (pair % kPairs * Width);
    return Pairs(pair % kPairs == kPairs - 1 ? shifted : shifted & uint16_t((1 << Width) - 1));
  }
};

// Computes what Linear does, from a quantized weight and the levels and scales that Round has made of x.
struct PackedLinear {
  const int32_t* rows;
  const int16_t* levels;
  const float* x_scales;
  Packed weight;
  Nullable<const float> bias;      // [columns]
  Nullable<const float> residual;  // [rows, columns]
  float* out;                      // [rows, columns]
  int64_t threads;
  BATON_FIELDS(rows, levels, x_scales, weight, bias, residual, out, threads)

  static constexpr int64_t kAheadWords = 1024;
  static constexpr int kRows = 4;  // a tile's registers hold 8 sums, 2 weights, an input and a product

  Partition partition() const { return {*rows, weight.columns, weight.depth * weight.bits / 8 + 1, threads}; }
  int64_t tasks() const { return partition().count(*rows); }

  void run(int64_t task) const { run_within(0, *rows, task); }
  void use_weights(void* data) { weight.data = static_cast<const uint8_t*>(data); }

  void run_within(int64_t begin, int64_t end, int64_t task) const {
    const Partition tasks = partition();
    const int64_t row = begin + tasks.first_row(task);
    const int64_t count = std::min(Partition::kRows, end - row);
    for (int64_t panel = tasks.first_panel(task), end_panel = tasks.end_panel(task); panel < end_panel; ++panel) {
      weight.bits == 4 ? multiply<4>(row, count, panel) : multiply<8>(row, count, panel);
    }
  }

  template <int Width>
  void multiply(int64_t row, int64_t count, int64_t panel) const {
    if (count > 2) return strip<Width, 0>(row, count, panel);
    count == 1 ? strip<Width, 1>(row, 1, panel) : strip<Width, 2>(row, 2, panel);
  }

  // One or two rows (Few) take the codes straight from their words. For more rows Few is 0, and each subgroup is
  // unpacked once for them all.
  template <int Width, int Few>
  __attribute__((noinline)) void strip(int64_t first_row, int64_t count, int64_t panel) const {
    Reg sums[Few ? Few : Partition::kRows][kParts];
    add_subgroups<Width, Few>(first_row, count, panel, sums);
    for (int64_t row = 0; row < (Few ? Few : count); ++row) finish(first_row + row, panel, sums[row]);
  }

  template <int Width, int Few>
  BATON_INLINE void add_subgroups(int64_t first_row, int64_t count, int64_t panel, Reg (*sums)[kParts]) const {
    const int64_t subgroups = weight.subgroups();
    const uint32_t* words = weight.words(panel);
    Reg scales[kParts];
    Pairs zeros[kParts];
    std::fill_n(&sums[0][0], (Few ? Few : count) * kParts, Reg{});
    int64_t group = panel * weight.groups();
    int64_t left_in_group = 0;
    for (int64_t subgroup = 0; subgroup < subgroups; ++subgroup, --left_in_group) {
      if (!left_in_group) {
        BATON_UNROLL for (int i = 0; i < kParts; ++i) {
          scales[i] = weight.scale(group, i);
          zeros[i] = arranged(weight.zero(group, i));
        }
        ++group;
        left_in_group = weight.subgroups_per_group;
      }
      BATON_UNROLL for (int i = 0; i < Width; ++i) fetch(words + kAheadWords + i * kLanes);
      const auto fresh = [&](int pair, int part) { return Packed::codes<Width>(words, pair, part) - zeros[part]; };
      const int64_t at = first_row * subgroups + subgroup;
      if constexpr (Few) {
        add_subgroup<Few>(at, subgroups, fresh, scales, sums);
      } else {
        Pairs unpacked[kSubgroup / 2][kParts];
        BATON_UNROLL for (int pair = 0; pair < kSubgroup / 2; ++pair) {
          BATON_UNROLL for (int part = 0; part < kParts; ++part) unpacked[pair][part] = fresh(pair, part);
        }
        const auto kept = [&](int pair, int part) { return unpacked[pair][part]; };
        for (int64_t row = 0; row < count; row += kRows) {
          asm("" : "+m"(unpacked));  // or the compiler would copy it about, trying to keep it in registers
          with_constant<kRows>(count - row, [&](auto height) {
            add_subgroup<decltype(height)::value>(at + row * subgroups, subgroups, kept, scales, sums + row);
          });
        }
      }
      words += Width * kLanes;
    }
  }

  template <int Rows, class Weights>
  BATON_INLINE void add_subgroup(int64_t at, int64_t subgroups, Weights weights, const Reg* scales,
                                 Reg (*sums)[kParts]) const {
    Ints dots[Rows][kParts] = {};
    BATON_UNROLL for (int pair = 0; pair < kSubgroup / 2; ++pair) {
      Pairs w[kParts];
      BATON_UNROLL for (int part = 0; part < kParts; ++part) w[part] = weights(pair, part);
      BATON_UNROLL for (int row = 0; row < Rows; ++row) {
        const Pairs input = load_pair(levels + (at + row * subgroups) * kSubgroup + 2 * pair);
        BATON_UNROLL for (int part = 0; part < kParts; ++part) add_dots(dots[row][part], input, w[part]);
      }
    }
    BATON_UNROLL for (int row = 0; row < Rows; ++row) {
      const Reg x_scale = splat(x_scales[at + row * subgroups]);
      BATON_UNROLL for (int part = 0; part < kParts; ++part) {
        sums[row][part] = fma(__builtin_convertvector(dots[row][part], Reg), scales[part] * x_scale, sums[row][part]);
      }
    }
  }

  BATON_INLINE void finish(int64_t row, int64_t panel, const Reg* sums) const {
    BATON_UNROLL for (int part = 0; part < kParts; ++part) {
      const int64_t column = panel * kLanes + part * kWidth;
      const int64_t left = weight.columns - column;
      const int64_t at = row * weight.columns + column;
      const Reg sum = bias ? sums[part] + load_first(bias + column, left) : sums[part];
      store_first(out + at, left, residual ? sum + load_first(residual + at, left) : sum);
    }
  }
};

// Computes what Embed does, from a quantized table.
struct PackedEmbed {
  const int32_t* rows;
  const int32_t* token_ids;
  Packed table;
  double scale;
  Nullable<const float> residual;  // [rows, depth]
  float* out;                      // [rows, depth]
  BATON_FIELDS(rows, token_ids, table, scale, residual, out)

  int64_t tasks() const { return *rows; }

  void run(int64_t row) const {
    const int64_t panel = token_ids[row] / kLanes;
    const int64_t lane = token_ids[row] % kLanes;
    const int64_t codes = 32 / table.bits;
    for (int64_t first = 0; first < table.depth; first += kSubgroup) {
      const int64_t group = panel * table.groups() + first / kSubgroup / table.subgroups_per_group;
      const float group_scale = table.scale(group, lane / kWidth)[lane % kWidth];
      const int zero = table.zero(group, lane / kWidth)[lane % kWidth * 2];
      for (int64_t k = first; k < std::min(first + kSubgroup, table.depth); ++k) {
        const uint32_t word = table.words(panel)[k / codes * kLanes + lane];
        const int code = word >> (k % 2 * 16 + k % codes / 2 * table.bits) & ((1 << table.bits) - 1);
        const float value = float(code - zero) * group_scale * float(scale);
        out[row * table.depth + k] = residual ? residual[row * table.depth + k] + value : value;
      }
    }
  }
};

}  // namespace baton
