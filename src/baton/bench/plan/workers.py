"""The fewest workers that carry a load within its limits: colocated, with prompts in chunks, and split."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from baton.bench.plan.roofline import Roofline
from baton.core.blocks import BLOCK_TOKENS
from baton.engine import sizing

MAX_WORKERS = 1024  # of each kind
MAX_UTILISATION = 0.8  # the share of its time that a worker may spend on prompts
GRPC_RATE = 1e9  # bytes of KV a second, as measured
NIXL_RATE = 20e9  # assumed, between GPUs
_MIN_CHUNK = 16
_CHUNK_GRAIN = 8


@dataclass(frozen=True)
class Traffic:
    """The load to plan for. Its requests arrive at random, and are all alike."""

    rate: float | None
    prompt_tokens: int  # after the prefix
    answer_tokens: int
    prefix_tokens: int  # every worker has these cached
    first_token_limit_s: float
    gap_limit_s: float

    @property
    def prompt(self) -> int:
        return self.prefix_tokens + self.prompt_tokens

    @property
    def tokens(self) -> int:
        return self.prompt + self.answer_tokens

    @property
    def uncached_tokens(self) -> int:
        return self.prompt - self.prefix_tokens // BLOCK_TOKENS * BLOCK_TOKENS

    @property
    def context(self) -> float:
        """The mean position of an answer's tokens."""
        return self.prompt + self.answer_tokens / 2

    @property
    def prompt_context(self) -> float:
        """The mean position of a prompt's uncached tokens."""
        return self.prompt - self.uncached_tokens / 2


@dataclass(frozen=True)
class Deployment:
    decode: int
    prefill: int
    devices: int  # GPUs, or hosts
    step_tokens: int  # the most tokens in a decode worker's step
    kv_transport: str
    streams: int  # on a decode worker, at a busy moment
    ttft_s: float  # nine requests in ten are quicker
    gap_s: float  # the longest step, at a busy moment


@dataclass(frozen=True)
class _DecodeLatency:
    streams: int
    first_s: float
    gap_s: float


class WorkerSearch:
    def __init__(self, roofline: Roofline, load: Traffic, sequences: int) -> None:
        """`sequences` is how many requests a worker has room for."""
        assert load.rate
        self._roofline = roofline
        self._load = load
        self._sequences = sequences
        self._steps_in_flight = min(roofline.steps_in_flight, sequences)
        self._rate = load.rate / self._steps_in_flight
        self._on_gpu = roofline.hardware.is_gpu
        self._ranks = roofline.config.tensor_parallel_size * roofline.steps_in_flight if self._on_gpu else 1
        self._max_step_tokens = sizing.step_tokens(roofline.config, self._on_gpu, makes_tokens=True)

    def colocated(self) -> Deployment | None:
        """Shorter steps keep the gaps down, so each length is tried, unless a flag fixes it."""
        lengths = [self._max_step_tokens]
        while not self._roofline.config.max_num_batched_tokens and lengths[-1] > _MIN_CHUNK:
            lengths.append(lengths[-1] * 15 // 16 // _CHUNK_GRAIN * _CHUNK_GRAIN)
        deployments = filter(None, map(self._chunked, lengths))
        return min(deployments, key=lambda deployment: deployment.devices, default=None)

    def split(self) -> Deployment | None:
        """On CPUs each host has one worker of each kind, and both are assumed to be busy."""
        roofline = self._roofline
        load = self._load
        if not self._on_gpu:
            roofline = replace(roofline, hardware=roofline.hardware.beside_another())
        chunks = math.ceil(load.uncached_tokens / sizing.step_tokens(roofline.config, self._on_gpu, makes_tokens=False))
        compute_s = chunks * roofline.step_s(0, 0, load.uncached_tokens / chunks, load.prompt_context)
        kv_bytes = load.uncached_tokens * roofline.token_bytes
        needs_nixl = self._on_gpu and kv_bytes / GRPC_RATE > compute_s
        transfer_s = kv_bytes / (NIXL_RATE if needs_nixl else GRPC_RATE)
        tail = (load.prompt - 1) % BLOCK_TOKENS + 1  # the decode worker computes the prompt's last block itself

        def latency(decode: int) -> _DecodeLatency | None:
            if self._rate / decode * transfer_s > MAX_UTILISATION:
                return None
            return self._decode_latency(roofline, decode, self._max_step_tokens, tail)

        def ttft_s(decode: int, prefill: int) -> float:
            """Transfer overlaps with computing, except for the last chunk's."""
            on_decode = latency(decode)
            if not on_decode:
                return math.inf
            on_prefill_s = _queued_s(self._rate / prefill, max(compute_s, transfer_s))
            return on_prefill_s + transfer_s / chunks + on_decode.first_s

        def keeps_limit(decode: int, prefill: int) -> bool:
            return ttft_s(decode, prefill) <= load.first_token_limit_s

        decode = _fewest(lambda count: keeps_limit(count, MAX_WORKERS if self._on_gpu else count))
        if not decode:
            return None
        if self._on_gpu:
            prefill = _fewest(lambda count: keeps_limit(decode, count))
            devices = (decode + prefill) * self._ranks
        else:
            prefill = devices = decode
        chosen = latency(decode)
        assert chosen
        return Deployment(
            decode=decode,
            prefill=prefill,
            devices=devices,
            step_tokens=self._max_step_tokens,
            kv_transport="nixl" if needs_nixl else "grpc",
            streams=chosen.streams,
            ttft_s=ttft_s(decode, prefill),
            gap_s=chosen.gap_s,
        )

    def _chunked(self, step_tokens: int) -> Deployment | None:
        def latency(workers: int) -> _DecodeLatency | None:
            own = self._decode_latency(self._roofline, workers, step_tokens, self._load.uncached_tokens)
            return own if own and own.first_s <= self._load.first_token_limit_s else None

        workers = _fewest(lambda count: bool(latency(count)))
        own = latency(workers) if workers else None
        if not own:
            return None
        return Deployment(workers, 0, workers * self._ranks, step_tokens, "grpc", own.streams, own.first_s, own.gap_s)

    def _decode_latency(self, roofline: Roofline, workers: int, step_tokens: int, prompt: int) -> _DecodeLatency | None:
        """Models a decode worker that computes `prompt` tokens of each request. None means that it cannot keep up.

        Streams accumulate until they end as fast as they begin. A busy moment has two standard deviations more streams.
        Prompts that arrive during one step share the next. An answer lasts many steps, so it meets a step with four
        standard deviations more prompts than the mean.
        """
        load = self._load
        rate = self._rate / workers

        def step_s(streams: int, tokens: float) -> float:
            return roofline.step_s(streams, load.context, tokens, load.prompt - prompt / 2)

        for streams in range(step_tokens):
            busy = _poisson_peak(streams, 2)
            if busy >= step_tokens or busy * self._steps_in_flight > self._sequences:
                return None
            chunks = math.ceil(prompt / (step_tokens - streams))
            prompt_s = chunks * step_s(streams, prompt / chunks)
            together = 1 + _poisson_peak(rate * step_s(busy, min(prompt, step_tokens - busy)), 4)
            most = min(together * prompt, step_tokens - busy)
            gap_s = roofline.step_s(
                busy, load.context, most, load.prompt - min(prompt, most) / 2
            )  # a prompt's last chunk
            if gap_s > load.gap_limit_s or rate * prompt_s > 1:
                return None
            steps_per_s = rate * chunks + (1 - rate * prompt_s) / step_s(max(1, streams), 0)
            if rate * load.answer_tokens / steps_per_s <= streams + 0.5:
                under_way_s = step_s(streams, 0) if streams else 0
                return _DecodeLatency(
                    max(1, busy) * self._steps_in_flight, under_way_s + _queued_s(rate, prompt_s), gap_s
                )
        return None


def _poisson_peak(mean: float, deviations: int) -> int:
    """Returns the count that lies this many standard deviations above a Poisson distribution's mean."""
    return round(mean + deviations * math.sqrt(mean))


def _queued_s(rate: float, each_s: float) -> float:
    """Returns the 90th percentile of the time to finish, in a queue whose jobs arrive at random and take `each_s`."""
    busy = rate * each_s
    if busy > MAX_UTILISATION:
        return math.inf
    return each_s * (1 + max(0, math.log(10 * busy)) / (2 * (1 - busy)))


def _fewest(enough: Callable[[int], bool]) -> int:
    """Returns the fewest workers that are enough, or 0 if not even MAX_WORKERS are."""
    fewest = 1 + bisect.bisect_left(range(1, MAX_WORKERS + 1), True, key=enough)
    return fewest if fewest <= MAX_WORKERS else 0
