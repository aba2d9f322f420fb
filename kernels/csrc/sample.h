// Choosing a token: edits and filters, then Gumbel-max with counter-based noise.
#pragma once

#include <algorithm>
#include <vector>

#include "arithmetic.h"
#include "signature.h"

namespace baton {

struct Candidate {
  float logit;
  int32_t token;

  // Likelier first; ties go to the lower token id.
  bool operator<(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

using Candidates = std::vector<Candidate>;

// SplitMix64's step. reference.py draws the same noise.
constexpr uint64_t mix(uint64_t state, uint64_t counter) {
  uint64_t z = state + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// Calls visit for each logit at or above `floor`, in token order. visit may raise the floor.
template <class Visit>
BATON_INLINE void scan(const float* logits, int64_t count, const float& floor, Visit visit) {
  for (int64_t i = 0; i < count; i += kWidth) {
    if (!any(load_first(logits + i, count - i, -kInfinity) >= floor)) continue;
    for (int64_t token = i; token < std::min(i + kWidth, count); ++token) {
      if (logits[token] >= floor) visit(Candidate{logits[token], int32_t(token)});
    }
  }
}

// Fills `best` with the k likeliest tokens, in order.
inline void likeliest(const float* logits, int64_t count, size_t k, Candidates& best) {
  best.clear();
  float floor = -kInfinity;
  scan(logits, count, floor, [&](Candidate next) {
    best.push_back(next);
    std::push_heap(best.begin(), best.end());
    if (best.size() <= k) return;
    std::pop_heap(best.begin(), best.end());
    best.pop_back();
    floor = best.front().logit;
  });
  std::sort_heap(best.begin(), best.end());
}

// The sum of e^((logit - peak) / temperature).
inline float total_mass(const float* logits, int64_t count, float peak, float temperature) {
  return sum(count, [&](int64_t i) {
    return exp((load_first(logits + i, count - i, -kInfinity) - peak) / temperature);
  });
}

// Penalties, biases and a grammar's mask: see LogitEdits in protocol.py.
struct Edits {
  const int32_t* counts;
  const int32_t* tokens;
  const float* penalties;
  const float* offsets;
  const int32_t* masked;
  const uint8_t* masks;
  int64_t max_edits;  // for one row
  BATON_FIELDS(counts, tokens, penalties, offsets, masked, masks, max_edits)

  // Returns the row's logits as sampling sees them.
  const float* apply(int64_t row, const float* logits, int64_t vocab) const {
    if (!counts[row] && !masked[row]) return logits;
    thread_local std::vector<float> edited;
    edited.assign(logits, logits + vocab);
    for (int64_t i = row * max_edits; i < row * max_edits + counts[row]; ++i) {
      float& logit = edited[tokens[i]];
      logit = (logit > 0 ? logit / penalties[i] : logit * penalties[i]) + offsets[i];
    }
    const uint8_t* mask = masks + row * ceil_div(vocab, 8);
    for (int64_t token = 0; masked[row] && token < vocab; ++token) {
      if (!(mask[token / 8] >> token % 8 & 1)) edited[token] = -kInfinity;
    }
    return edited.data();
  }
};

// Chooses each row's token, and reports logprobs. SamplingRows in protocol.py describes the settings.
struct Sample {
  const int32_t* rows;
  const float* logits;  // [rows, vocab]
  int64_t vocab;
  int64_t sampleable;  // ids from here on only pad the embedding table
  const int32_t* positions;
  const float* temperatures;
  const float* top_ps;
  const float* min_ps;
  const int32_t* top_ks;
  const uint64_t* seeds;
  const int32_t* choices;         // each row's index among its prompt's choices, which varies the noise
  const int32_t* logprob_counts;  // how many of the likeliest tokens to report; -1 for no logprobs at all
  const int32_t* targets;         // the token to report instead of choosing one, or -1
  Edits edits;
  int64_t width;    // how many entries a row of `tokens` and of `logprobs` has
  int32_t* tokens;  // [rows, width]: the chosen token, then the likeliest ones
  float* logprobs;  // [rows, width]; a row's first is NaN if any of its logits is not finite
  BATON_FIELDS(rows, logits, vocab, sampleable, positions, temperatures, top_ps, min_ps, top_ks, seeds, choices,
               logprob_counts, targets, edits, width, tokens, logprobs)

  // The noise lies within (-2.9, 16.7), so a token this far below the best can never win.
  static constexpr float kNoChanceBelow = -20.f;

  int64_t tasks() const { return *rows; }

  void run(int64_t row) const {
    thread_local Candidates candidates;
    const float* x = logits + row * vocab;
    tokens[row * width] = targets[row] >= 0 ? targets[row] : choose(row, edits.apply(row, x, vocab), candidates);
    logprobs[row * width] = 0;  // or the last step's NaN would stay
    if (logprob_counts[row] >= 0) report(row, x, candidates);
    if (!all_finite(x, vocab)) logprobs[row * width] = kNan;
  }

  int32_t choose(int64_t row, const float* x, Candidates& candidates) const {
    const float peak = largest(x, sampleable);
    if (temperatures[row] == 0) {
      candidates.clear();
      scan(x, sampleable, peak, [&](Candidate best) { candidates.push_back(best); });
    } else {
      filter(row, x, peak, candidates);
    }
    // Only a row of NaN leaves no candidate; it must still yield an id that can be embedded.
    if (candidates.empty()) return 0;
    return temperatures[row] == 0 ? candidates[0].token : draw(row, peak, candidates);
  }

  // Applies top-k, top-p within those, then min-p.
  void filter(int64_t row, const float* x, float peak, Candidates& kept) const {
    const float temperature = temperatures[row];
    const float top_p = top_ps[row];
    const auto weight = [&](Candidate c) { return exp((c.logit - peak) / temperature); };
    const auto collect = [&](float below_peak) {
      kept.clear();
      scan(x, sampleable, peak + below_peak * temperature, [&](Candidate c) { kept.push_back(c); });
    };

    double mass = 0;
    if (top_ks[row] > 0 && top_ks[row] < sampleable) {
      likeliest(x, sampleable, top_ks[row], kept);
      for (Candidate c : kept) mass += weight(c);
    } else if (top_p < 1) {
      // Tokens that each weigh under (1 - top_p) / vocab of the whole lie outside the nucleus.
      mass = total_mass(x, sampleable, peak, temperature);
      collect(std::min(0.f, log(float((1 - top_p) * mass / sampleable))));
      std::sort(kept.begin(), kept.end());
    } else {
      collect(kNoChanceBelow);
    }
    if (top_p < 1) {
      size_t count = 0;
      for (double covered = 0; count < kept.size() && (!count || covered < top_p * mass);) {
        covered += weight(kept[count++]);
      }
      kept.resize(count);
    }
    if (min_ps[row] > 0) {
      const auto unlikely = [&](Candidate c) { return weight(c) < min_ps[row]; };
      kept.erase(std::remove_if(kept.begin(), kept.end(), unlikely), kept.end());
    }
  }

  int32_t draw(int64_t row, float peak, const Candidates& candidates) const {
    const uint64_t key = mix(mix(mix(0, seeds[row]), choices[row]), positions[row]);
    Candidate winner{-kInfinity, candidates[0].token};
    for (size_t first = 0; first < candidates.size(); first += kWidth) {
      const int count = std::min<size_t>(kWidth, candidates.size() - first);
      Reg logit{}, uniform = splat(0.5f);
      for (int i = 0; i < count; ++i) {
        logit[i] = candidates[first + i].logit;
        uniform[i] = (float(int32_t(mix(key, candidates[first + i].token) >> 41)) + 0.5f) * 0x1p-23f;
      }
      const Reg noisy = (logit - peak) / temperatures[row] - log(-log(uniform));
      for (int i = 0; i < count; ++i) winner = std::min(winner, Candidate{noisy[i], candidates[first + i].token});
    }
    return winner.token;
  }

  // Logprobs are the model's own: before edits, temperature and filters.
  void report(int64_t row, const float* x, Candidates& best) const {
    const float peak = largest(x, vocab);
    const float log_mass = log(total_mass(x, vocab, peak, 1));
    int32_t* ids = tokens + row * width;
    const size_t count = logprob_counts[row];
    if (count) likeliest(x, sampleable, count, best);
    for (size_t i = 0; i < count; ++i) ids[1 + i] = i < best.size() ? best[i].token : 0;
    for (size_t i = 0; i <= count; ++i) {
      const float logprob = x[ids[i]] - peak - log_mass;
      logprobs[row * width + i] = logprob > -9999.f ? logprob : -9999.f;
    }
  }
};

}  // namespace baton
