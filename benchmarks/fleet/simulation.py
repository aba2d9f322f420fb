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
from baton.core.blocks import BLOCK_TOKENS, prompt_keys
from baton.core.errors import RequestError
from baton.core.placement import Demand, Placement, Reason, Reservation, Split, min_transfer_blocks, place
from baton.core.request import Filled, PrefillSource, Request, Token
from baton.core.scheduler import SchedulerConfig
from baton.core.worker_view import Capacity, WorkerView
from benchmarks.fleet.traces import conversations
from benchmarks.fleet.workers import MESSAGE_S, SHARED_CACHE, Clock, Job, Worker

# A worker's defaults on a GPU.
_MAX_SEQUENCES = 256
_PREFILL_STEP_TOKENS, _DECODE_STEP_TOKENS = 8192, 2048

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
class Trip:
    """What became of one request."""

    hashing_s: float  # of this machine's time
    placing_s: float  # likewise
    reason: Reason
    foreseen_wait_s: float
    first_token_s: float = 0
    last_token_s: float = 0


@dataclass(frozen=True)
class Outcome:
    trips: Sequence[Trip]
    hit_rate: float  # the share of prompt tokens that nobody computed
    workers: Sequence[Worker]  # prefill, then decode


class _Link(WorkerView):
    def __init__(self, address: str, worker: Worker) -> None:
        config = worker.scheduler.config
        super().__init__("one model", Capacity(config.blocks, config.max_sequences))
        self.address, self.worker = address, worker
        worker.views.append(self)


class _Router:
    def __init__(
        self, clock: Clock, policy: Policy, prefill: dict[str, Worker], decode: dict[str, Worker], seed: int
    ) -> None:
        self._clock, self._policy = clock, policy
        # Least recently chosen first.
        self._prefill = list(itertools.starmap(_Link, prefill.items()))
        self._decode = list(itertools.starmap(_Link, decode.items()))
        for links in (self._prefill, self._decode):
            random.Random(seed).shuffle(links)

    def serve(self, request_id: int, arrival: Arrival, seen: set[int]) -> Trip:
        """`seen` is the shared cache."""
        tokens, began = arrival.tokens(), time.perf_counter()
        keys = prompt_keys(tokens, "")
        hashing_s, shared = time.perf_counter() - began, 0
        if self._policy is Policy.SHARED_CACHE:
            shared = len(seen.intersection(keys))
            seen.update(keys)

        began = time.perf_counter()
        demand = Demand(len(tokens) - shared * BLOCK_TOKENS, keys[shared:])
        placement = self._place(demand)
        pledge = Reservation(demand, placement)
        trip = Trip(hashing_s, time.perf_counter() - began, placement.reason, placement.wait_s)

        source = SHARED_CACHE if shared else None
        self._decode.remove(placement.decode)
        self._decode.append(placement.decode)
        if placement.prefill:
            self._prefill.remove(placement.prefill)
            self._prefill.append(placement.prefill)
            source = PrefillSource(placement.prefill.address, min_transfer_blocks(Split.AUTO))
        request = Request(request_id, tokens, arrival.answer_tokens, source=source)
        job = Job(request, partial(self._hear, trip, pledge, self._clock.now), shared)
        self._clock.after(MESSAGE_S, partial(placement.decode.worker.add, job))
        return trip

    def _place(self, demand: Demand) -> Placement[_Link, _Link]:
        if self._policy is Policy.ROUND_ROBIN:
            return place(demand, Split.ALWAYS, self._decode[:1], self._prefill[:1])
        return place(demand, Split.AUTO, self._decode, self._prefill)

    def _hear(self, trip: Trip, pledge: Reservation, arrived_at: float, token: Token | Filled) -> None:
        assert isinstance(token, Token)
        if token.provenance:
            trip.first_token_s = self._clock.now - arrived_at
            pledge.filled()
        if token.finish:
            trip.last_token_s = self._clock.now - arrived_at
            pledge.end()


def simulate(trace: Sequence[Arrival], scenario: Scenario, policy: Policy) -> Outcome:
    """Requests go to the routers in turn, and none is refused."""
    clock, config = Clock(), partial(SchedulerConfig, scenario.blocks, _MAX_SEQUENCES, max_waiting=len(trace))
    prefill = {f"prefill {i}": Worker(clock, config(_PREFILL_STEP_TOKENS), {}) for i in range(scenario.prefill)}
    decode = {f"decode {i}": Worker(clock, config(_DECODE_STEP_TOKENS), prefill) for i in range(scenario.decode)}
    routers = [_Router(clock, policy, prefill, decode, seed) for seed in range(scenario.routers)]
    trips: list[Trip] = []
    seen: set[int] = set()

    def arrive(number: int) -> None:
        trips.append(routers[number % len(routers)].serve(number, trace[number], seen))

    for number, arrival in enumerate(trace):
        clock.after(arrival.at_s / scenario.speed, partial(arrive, number))
    workers = [*prefill.values(), *decode.values()]
    for second, worker in itertools.product(range(int(trace[-1].at_s / scenario.speed)), workers):
        clock.after(second, worker.report)  # heartbeats
    clock.run()

    computed = sum(worker.rows for worker in workers) - sum(arrival.answer_tokens - 1 for arrival in trace)
    return Outcome(trips, 1 - computed / sum(arrival.prompt_tokens for arrival in trace), workers)


def percentile(values: Iterable[float], percent: int) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) * percent // 100]


def describe(outcome: Outcome) -> dict[str, str]:
    trips = outcome.trips

    def spread(values: Sequence[float], *percents: int) -> str:
        return ", ".join(f"p{percent} {percentile(values, percent):.2f}" for percent in percents)

    figures = {
        "hit rate": f"{outcome.hit_rate:.1%}",
        "first token, s": spread([trip.first_token_s for trip in trips], 50, 90, 99),
        "last token, s": spread([trip.last_token_s for trip in trips], 50, 90, 99),
        "split": f"{sum(trip.reason is Reason.SPLIT for trip in trips) / len(trips):.0%}",
        "placing, ms": spread([trip.placing_s * 1000 for trip in trips], 50, 99),
        "hashing, ms": spread([trip.hashing_s * 1000 for trip in trips], 50, 99),
    }
    if late := [trip for trip in trips if max(trip.foreseen_wait_s, trip.first_token_s) > _LONG_WAIT_S]:
        ratios = [trip.foreseen_wait_s / trip.first_token_s for trip in late]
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
