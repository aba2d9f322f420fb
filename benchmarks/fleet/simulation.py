"""Replays a trace through the real placement code and schedulers: `python -m benchmarks.fleet.simulation TRACE`."""

import argparse
import enum
import itertools
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from baton.bench.traces import Arrival, read_trace
from baton.core.blocks import BLOCK_TOKENS, prompt_block_keys
from baton.core.errors import RequestError
from baton.core.placement import ExpectedLoad, Placement, PromptNeeds, Reason, Split, min_transfer_blocks, place
from baton.core.request import Filled, PrefillSource, Request, Token
from baton.core.scheduler import SchedulerConfig
from baton.core.worker_view import Capacity, WorkerView
from benchmarks.fleet.traces import conversations
from benchmarks.fleet.workers import MESSAGE_S, SHARED_CACHE, Clock, Job, Worker

# A worker's defaults on a GPU.
_MAX_SEQUENCES = 256
_PREFILL_STEP_TOKENS = 8192
_DECODE_STEP_TOKENS = 2048

_LONG_WAIT_S = 10


class Policy(enum.StrEnum):
    BATON = "baton"
    ROUND_ROBIN = "round-robin"
    SHARED_CACHE = "shared-cache"  # any worker gets, at no cost, every block of every earlier prompt


@dataclass(frozen=True)
class Scenario:
    prefill: int = 30
    decode: int = 70
    blocks: int = 25_000  # in each pool
    routers: int = 1
    speed: float = 1.0  # times the trace's own rate


@dataclass
class RequestRecord:
    """What became of one request."""

    hashing_s: float  # in real time, not simulated time
    placing_s: float  # in real time too
    reason: Reason
    predicted_wait_s: float
    first_token_s: float = 0
    last_token_s: float = 0


@dataclass(frozen=True)
class Outcome:
    records: Sequence[RequestRecord]
    hit_rate: float  # the share of prompt tokens that nobody computed
    workers: Sequence[Worker]  # prefill, then decode


class _Link(WorkerView):
    def __init__(self, address: str, worker: Worker) -> None:
        config = worker.scheduler.config
        super().__init__("one model", Capacity(config.blocks, config.max_sequences))
        self.address = address
        self.worker = worker
        worker.views.append(self)


class _Router:
    def __init__(
        self, clock: Clock, policy: Policy, prefill: dict[str, Worker], decode: dict[str, Worker], seed: int
    ) -> None:
        self._clock = clock
        self._policy = policy
        # Both lists have the least recently chosen worker first.
        self._prefill = list(itertools.starmap(_Link, prefill.items()))
        self._decode = list(itertools.starmap(_Link, decode.items()))
        for links in (self._prefill, self._decode):
            random.Random(seed).shuffle(links)

    def serve(self, request_id: int, arrival: Arrival, seen: set[int]) -> RequestRecord:
        """`seen` is the shared cache."""
        tokens = arrival.tokens()
        began = time.perf_counter()
        keys = prompt_block_keys(tokens, "")
        hashing_s = time.perf_counter() - began
        shared = 0
        if self._policy is Policy.SHARED_CACHE:
            shared = len(seen.intersection(keys))
            seen.update(keys)

        began = time.perf_counter()
        needs = PromptNeeds(len(tokens) - shared * BLOCK_TOKENS, keys[shared:])
        placement = self._place(needs)
        expected_load = ExpectedLoad(needs, placement)
        record = RequestRecord(hashing_s, time.perf_counter() - began, placement.reason, placement.wait_s)

        source = SHARED_CACHE if shared else None
        self._decode.remove(placement.decode)
        self._decode.append(placement.decode)
        if placement.prefill:
            self._prefill.remove(placement.prefill)
            self._prefill.append(placement.prefill)
            source = PrefillSource(placement.prefill.address, min_transfer_blocks(Split.AUTO))
        request = Request(request_id, tokens, arrival.answer_tokens, prefill_source=source)
        job = Job(request, partial(self._on_token, record, expected_load, self._clock.now), shared)
        self._clock.after(MESSAGE_S, partial(placement.decode.worker.add, job))
        return record

    def _place(self, needs: PromptNeeds) -> Placement[_Link, _Link]:
        if self._policy is Policy.ROUND_ROBIN:
            return place(needs, Split.ALWAYS, self._decode[:1], self._prefill[:1])
        return place(needs, Split.AUTO, self._decode, self._prefill)

    def _on_token(
        self, record: RequestRecord, expected_load: ExpectedLoad, arrived_at: float, token: Token | Filled
    ) -> None:
        assert isinstance(token, Token)
        if token.provenance:
            record.first_token_s = self._clock.now - arrived_at
            expected_load.mark_prompt_computed()
        if token.finish:
            record.last_token_s = self._clock.now - arrived_at
            expected_load.end()


def simulate(trace: Sequence[Arrival], scenario: Scenario, policy: Policy) -> Outcome:
    """Requests go to the routers in turn, and none is refused."""
    clock = Clock()
    config = partial(SchedulerConfig, scenario.blocks, _MAX_SEQUENCES, max_waiting=len(trace))
    prefill = {f"prefill {i}": Worker(clock, config(_PREFILL_STEP_TOKENS), {}) for i in range(scenario.prefill)}
    decode = {f"decode {i}": Worker(clock, config(_DECODE_STEP_TOKENS), prefill) for i in range(scenario.decode)}
    routers = [_Router(clock, policy, prefill, decode, seed) for seed in range(scenario.routers)]
    records: list[RequestRecord] = []
    seen: set[int] = set()

    def arrive(number: int) -> None:
        records.append(routers[number % len(routers)].serve(number, trace[number], seen))

    for number, arrival in enumerate(trace):
        clock.after(arrival.at_s / scenario.speed, partial(arrive, number))
    workers = [*prefill.values(), *decode.values()]
    for second, worker in itertools.product(range(int(trace[-1].at_s / scenario.speed)), workers):
        clock.after(second, worker.report)  # heartbeats
    clock.run()

    computed = sum(worker.rows for worker in workers) - sum(arrival.answer_tokens - 1 for arrival in trace)
    return Outcome(records, 1 - computed / sum(arrival.prompt_tokens for arrival in trace), workers)


def percentile(values: Iterable[float], percent: int) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) * percent // 100]


def describe(outcome: Outcome) -> dict[str, str]:
    records = outcome.records

    def spread(values: Sequence[float], *percents: int) -> str:
        return ", ".join(f"p{percent} {percentile(values, percent):.2f}" for percent in percents)

    figures = {
        "hit rate": f"{outcome.hit_rate:.1%}",
        "first token, s": spread([record.first_token_s for record in records], 50, 90, 99),
        "last token, s": spread([record.last_token_s for record in records], 50, 90, 99),
        "split": f"{sum(record.reason is Reason.SPLIT for record in records) / len(records):.0%}",
        "placing, ms": spread([record.placing_s * 1000 for record in records], 50, 99),
        "hashing, ms": spread([record.hashing_s * 1000 for record in records], 50, 99),
    }
    if late := [record for record in records if max(record.predicted_wait_s, record.first_token_s) > _LONG_WAIT_S]:
        ratios = [record.predicted_wait_s / record.first_token_s for record in late]
        figures["foreseen wait / first token"] = f"{spread(ratios, 10, 50, 90, 100)} ({len(late)} long waits)"
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet.simulation", description=__doc__)
    parser.add_argument(
        "trace", help="a file in Mooncake's or Azure's format, or 'synthetic' for made-up conversations"
    )
    parser.add_argument("--policy", type=Policy, choices=list(Policy), nargs="+", default=list(Policy))
    for field in fields(Scenario):
        parser.add_argument(f"--{field.name}", type=type(field.default), default=field.default, help="%(default)s")
    args = parser.parse_args(argv)
    scenario = Scenario(**{field.name: getattr(args, field.name) for field in fields(Scenario)})
    if scenario.prefill < 0 or min(scenario.decode, scenario.blocks, scenario.routers, scenario.speed) <= 0:
        parser.error("--prefill must be at least 0, and the other numbers above 0")
    try:
        trace = conversations(400) if args.trace == "synthetic" else read_trace(Path(args.trace))
    except ValueError as error:
        parser.error(str(error))

    print(f"{len(trace)} requests, {scenario}")
    for policy in args.policy:
        try:
            figures = describe(simulate(trace, scenario, policy))
        except RequestError as error:
            parser.error(f"{error.message}; raise --blocks")
        print(policy, *(f"  {name:<28} {value}" for name, value in figures.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
