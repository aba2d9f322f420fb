"""Chooses tokens without sorting the vocabulary.

Top-k and top-p each keep a leading run of the tokens in order of rank. So take the Gumbel-max winner of all tokens: if
it is kept, it is also the winner among those that are. If not, nothing behind it is kept either, and the next candidate
is the winner of those ahead of it. A few passes thus reach the very token that sorting and cutting would.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.protocol import LogitEdits, Rows, SamplingRows

_MOST_LANES = 8192


@triton.jit
def _mix(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """SplitMix64's step, as in sample.h."""
    z = state + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _read(logits: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + tokens, tokens < SIZE, -float("inf")).to(tl.float32)
    return tl.where(x == x, x, -float("inf"))


@triton.jit
def _ahead(x: tl.tensor, tokens: tl.tensor, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Likelier first; ties go to the lower id."""
    return (x > logit) | ((x == logit) & (tokens < token))


@triton.jit
def _winner(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 2**31 - 1))


@triton.jit
def _next_best(
    logits: tl.tensor, logit: tl.tensor, token: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The logit and the id that rank just behind those given. Where only -inf is left, the id is 0."""
    best, owners = tl.full([LANES], -float("inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, SIZE, LANES):
        tokens = first + tl.arange(0, LANES)
        x = _read(logits, tokens, SIZE)
        better = _ahead(logit, token, x, tokens) & (x > best)
        best, owners = tl.where(better, x, best), tl.where(better, tokens, owners)
    return _winner(best, owners)


@triton.jit
def _weigh(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    logit: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """How many tokens rank ahead of the one given, and their mass, the best one's being 1."""
    counts, masses = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.float32)
    for first in range(0, SIZE, LANES):
        tokens = first + tl.arange(0, LANES)
        x = _read(logits, tokens, SIZE)
        ahead = _ahead(x, tokens, logit, token)
        counts += ahead.to(tl.int32)
        masses += tl.where(ahead, tl.exp((x - peak) / temperature), 0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _kth_logit(
    logits: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The k-th highest, or `low` if it is lower. Each halving moves a bound to a logit that occurs."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, low)
        counts, above, below = (
            tl.zeros([LANES], tl.int32),
            tl.full([LANES], high, tl.float32),
            tl.full([LANES], low, tl.float32),
        )
        for first in range(0, SIZE, LANES):
            x = _read(logits, first + tl.arange(0, LANES), SIZE)
            counts += (x > middle).to(tl.int32)
            above = tl.where(x > middle, tl.minimum(above, x), above)
            below = tl.where(x > middle, below, tl.maximum(below, x))
        enough = tl.sum(counts) >= k
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _draw(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    logit: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The Gumbel-max winner of the tokens that rank ahead of the one given, and whose scaled logit reaches `floor`."""
    best, owners = tl.full([LANES], -float("inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, SIZE, LANES):
        tokens = first + tl.arange(0, LANES)
        x = _read(logits, tokens, SIZE)
        scaled = (x - peak) / temperature
        uniform = ((_mix(key, tokens) >> 41).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-23
        noisy = scaled - tl.log(-tl.log(uniform))
        better = _ahead(x, tokens, logit, token) & (scaled >= floor) & (noisy > best)
        best, owners = tl.where(better, noisy, best), tl.where(better, tokens, owners)
    return _winner(best, owners)[1]


@triton.jit
def _sample(
    logits: tl.tensor,
    peak: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """`peak` is the finite logit of `best`, which every filter keeps."""
    nothing, floor = -float("inf"), tl.minimum(tl.log(min_p), 0)
    top_k = tl.where((top_k > 0) & (top_k < SIZE), top_k, SIZE)
    token = _draw(logits, peak, temperature, floor, key, nothing, 0, SIZE, LANES)
    doubtful = (token != best) & ((top_k < SIZE) | (top_p < 1))
    nucleus = tl.full([], float("inf"), tl.float32)  # the mass ahead of a kept token is below this
    if doubtful & (top_p < 1):
        last = tl.full([], nothing, tl.float32)
        if top_k < SIZE:  # top-p is a share of what top-k leaves; 30 below the peak, tokens weigh nothing
            last = _kth_logit(logits, top_k, peak - 30 * temperature, peak, SIZE, LANES)
        ahead, mass = _weigh(logits, peak, temperature, last, 0, SIZE, LANES)
        nucleus = top_p * (mass + (top_k - ahead) * tl.exp((last - peak) / temperature))
    while doubtful:
        logit = tl.load(logits + token)
        rank, covered = _weigh(logits, peak, temperature, logit, token, SIZE, LANES)
        doubtful = (rank >= top_k) | (covered >= nucleus)
        if doubtful:
            token = _draw(logits, peak, temperature, floor, key, logit, token, SIZE, LANES)
            doubtful = token != best
    return token


@triton.jit
def _mask(
    count: tl.tensor,
    logits: tl.tensor,
    masked: tl.tensor,
    masks: tl.tensor,
    edited: tl.tensor,
    logprobs: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Copies each row to `edited`, with -inf for what its grammar forbids, and marks a row that is not finite."""
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    if row >= tl.load(count):
        return
    x = _read(logits + row * VOCAB, tokens, VOCAB)
    not_finite = (tl.abs(x) == float("inf")) & (tokens < VOCAB)  # NaN was read as -inf
    if tl.max(not_finite.to(tl.int32)) != 0:
        tl.store(logprobs + row * WIDTH, float("nan"))
    if tl.load(masked + row) != 0:
        bits = tl.load(masks + row * ((VOCAB + 7) // 8) + tokens // 8, tokens < VOCAB, 0).to(tl.int32)
        x = tl.where((bits >> (tokens % 8)) & 1 == 1, x, -float("inf"))
    tl.store(edited + row * VOCAB + tokens, x, tokens < VOCAB)


@triton.jit(do_not_specialize=["most_edits"])
def _edit(
    count: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    penalties: tl.tensor,
    offsets: tl.tensor,
    most_edits: tl.int32,
    edited: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """LANES is at least the program's threads. Fewer would be mirrored, and an edit could be applied twice."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    total = tl.load(counts + row)
    for first in range(0, total, LANES):
        indices = first + tl.arange(0, LANES)
        at, live = row * most_edits + indices, indices < total
        targets, penalty = edited + row * VOCAB + tl.load(tokens + at, live, 0), tl.load(penalties + at, live, 1)
        x = tl.load(targets, live, 0)
        tl.store(targets, tl.where(x > 0, x / penalty, x * penalty) + tl.load(offsets + at, live, 0), live)


@triton.jit
def _choose(
    count: tl.tensor,
    edited: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    seeds: tl.tensor,
    choices: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    SAMPLEABLE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    token, logits, temperature = tl.load(targets + row), edited + row * VOCAB, tl.load(temperatures + row)
    if token < 0:
        peak, token = _next_best(logits, float("inf"), -1, SAMPLEABLE, LANES)
        if (temperature != 0) & (tl.abs(peak) < float("inf")):
            key = _mix(tl.zeros([], tl.uint64), tl.load(seeds + row))
            key = _mix(_mix(key, tl.load(choices + row)), tl.load(positions + row))
            top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
            token = _sample(logits, peak, token, temperature, top_k, top_p, min_p, key, SAMPLEABLE, LANES)
    tl.store(chosen + row * WIDTH, token)


@triton.jit
def _report(
    count: tl.tensor,
    all_logits: tl.tensor,
    logprob_counts: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    SAMPLEABLE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Logprobs are the model's own: before edits, temperature and filters."""
    row = tl.program_id(0).to(tl.int64)
    wanted, logits = tl.load(logprob_counts + row), all_logits + row * VOCAB
    if (row >= tl.load(count)) | (wanted < 0):
        return
    mark = tl.load(logprobs + row * WIDTH)
    if mark != mark:  # `_mask` found a logit that is not finite
        return
    peak, _ = _next_best(logits, float("inf"), -1, VOCAB, LANES)
    log_mass = tl.log(_weigh(logits, peak, 1.0, -float("inf"), 0, VOCAB, LANES)[1])
    logprob = tl.load(logits + tl.load(tokens + row * WIDTH)).to(tl.float32) - peak - log_mass
    tl.store(logprobs + row * WIDTH, tl.where(logprob > -9999, logprob, -9999))
    logit, token = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for rank in range(1, wanted + 1):
        logit, token = _next_best(logits, logit, token, SAMPLEABLE, LANES)
        logprob = logit - peak - log_mass
        tl.store(tokens + row * WIDTH + rank, token)
        tl.store(logprobs + row * WIDTH + rank, tl.where(logprob > -9999, logprob, -9999))


def sample(
    logits: Tensor, sampleable: int, sampling: SamplingRows, edits: LogitEdits, rows: Rows, width: int
) -> tuple[Tensor, Tensor]:
    (size, vocab), count = logits.shape, rows.count
    edited, tokens = torch.empty_like(logits, dtype=torch.float32), count.new_zeros(size, width)
    logprobs, lanes = edited.new_zeros(size, width), min(_MOST_LANES, triton.next_power_of_2(vocab))
    _mask[size, triton.cdiv(vocab, 2048)](
        count, logits, edits.masked, edits.masks, edited, logprobs, width, vocab, 2048
    )
    lists = (edits.counts, edits.tokens, edits.penalties, edits.offsets, edits.tokens.shape[1])
    _edit[(size,)](count, *lists, edited, vocab, 1024)
    filters = (sampling.temperatures, sampling.top_ps, sampling.min_ps, sampling.top_ks)
    draws, sizes = (sampling.seeds, sampling.choices, sampling.targets), (width, vocab, sampleable, lanes)
    _choose[(size,)](count, edited, rows.positions, *filters, *draws, tokens, *sizes, num_warps=16)
    _report[(size,)](count, logits, sampling.logprob_counts, tokens, logprobs, *sizes, num_warps=16)
    return tokens, logprobs
