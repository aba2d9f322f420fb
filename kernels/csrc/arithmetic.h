// exp, log, tanh and reductions that give the same bits on every instruction set, which libm does not.
#pragma once

#include <limits>

#include "simd.h"

namespace baton {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Adding this to a float leaves the nearest integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// ln 2 in two pieces; the first has so few digits that its small multiples are exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;

// e^x for x <= 0, to about 2e-7 relative. Zero below -87, where it would be subnormal, and for NaN.
BATON_INLINE Reg exp(Reg x) {
  const Reg shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Reg n = shifted - kRounder;
  const Reg r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Reg series = splat(1.f / 720);
  BATON_UNROLL for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  return x >= -87.f ? Reg(Bits(series) + (Bits(shifted) << 23)) : Reg{};
}

// ln x for a positive normal x: x = m 2^e with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
BATON_INLINE Reg log(Reg x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // the constant is sqrt(1/2)
  const Reg m = Reg(Bits(x) - (Bits(exponent) << 23));
  const Reg e = __builtin_convertvector(exponent, Reg);
  const Reg s = (m - 1.f) / (m + 1.f);
  constexpr float kSeries[] = {2.f / 7, 2.f / 5, 2.f / 3, 2.f};
  Reg series = splat(2.f / 9);
  BATON_UNROLL for (float coefficient : kSeries) series = fma(series, s * s, splat(coefficient));
  return fma(e, splat(kLn2High), fma(e, splat(kLn2Low), series * s));
}

// x / (1 + e^-t). It never overflows, whatever t's sign.
BATON_INLINE Reg times_sigmoid(Reg x, Reg t) {
  const Reg decay = exp(t < 0.f ? t : -t);
  return (t < 0.f ? x * decay : x) / (1.f + decay);
}

// cap * tanh(x / cap), to about 2e-7 of cap. NaN stays NaN.
BATON_INLINE Reg soft_cap(Reg x, float cap) {
  const Reg decay = exp((x < 0.f ? x : -x) * (2.f / cap));
  const Reg size = (1.f - decay) / (1.f + decay) * cap;
  const Reg positive_or_nan = x >= 0.f ? size : x;
  return x < 0.f ? -size : positive_or_nan;
}

BATON_INLINE float exp(float x) { return exp(splat(x))[0]; }
BATON_INLINE float log(float x) { return log(splat(x))[0]; }

// Adds up term(i) for i = 0, kWidth, ... up to `count` rounded up to whole rows of lanes.
// Element i goes to lane i mod 16, and the lanes meet in one tree.
template <class Term>
BATON_INLINE float sum(int64_t count, Term term) {
  Reg parts[kParts] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    BATON_UNROLL for (int part = 0; part < kParts; ++part) parts[part] += term(i + part * kWidth);
  }
  float lanes[kLanes];
  std::memcpy(lanes, parts, sizeof lanes);
  BATON_UNROLL for (int half = kLanes / 2; half; half /= 2) {
    BATON_UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// Zero times a finite number is zero, and times any other is NaN.
BATON_INLINE bool all_finite(const float* x, int64_t count) {
  return sum(count, [&](int64_t i) { return load_first(x + i, count - i) * 0.f; }) == 0;
}

// Returns the largest of `count` floats, and ignores NaN.
BATON_INLINE float largest(const float* x, int64_t count) {
  Reg peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kWidth) {
    const Reg next = load_first(x + i, count - i, -kInfinity);
    peaks = next > peaks ? next : peaks;
  }
  float peak = peaks[0];
  BATON_UNROLL for (int i = 1; i < kWidth; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  return peak + 0.f;  // which of two zeros won depends on the width; this makes both +0
}

}  // namespace baton
