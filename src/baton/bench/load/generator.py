"""Sends each request at its time, whatever has become of earlier ones, and records when its tokens arrive."""

import asyncio
import contextlib
import itertools
import secrets
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.bench.load.targets import Failure, Target, Tokens, Usage
from baton.bench.load.workloads import PlannedRequest


@dataclass
class RequestResult:
    """What was measured of one request. Times are in seconds since the run began."""

    request: PlannedRequest
    due_s: float  # latencies count from here
    held: bool = False  # whether it had to wait because of the concurrency cap
    late_s: float = 0  # how late the generator itself was in sending it
    message_times_s: "array[float]" = field(default_factory=lambda: array("d"))
    first_tokens: int | None = None  # the tokens in the first message, if the server says
    streamed_tokens: int = 0  # a message that does not say counts as one
    usage: Usage = field(default_factory=Usage)
    failure: Failure | None = None
    end_s: float | None = None  # None if the run was stopped first

    @property
    def tokens(self) -> int:
        return self.usage.answer_tokens or self.streamed_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens or self.request.prompt_tokens

    @property
    def first_token_s(self) -> float:
        return self.message_times_s[0] - self.due_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.message_times_s)]

    @property
    def inter_token_s(self) -> float | None:
        """The mean time of each token after the first message, or None if only one message came."""
        times = self.message_times_s
        later_tokens = self.tokens - (self.first_tokens or max(1, round(self.tokens / len(times))))
        return (times[-1] - times[0]) / later_tokens if len(times) > 1 and later_tokens > 0 else None


class LoadGenerator:
    """Generates one run's load. If `offer` is cancelled, the results so far are kept."""

    def __init__(
        self, target: Target, timeout_s: float, on_end: Callable[[RequestResult], object] = lambda _: None
    ) -> None:
        self.results: list[RequestResult] = []
        self.duration_s = 0.0
        self.cpu_s = 0.0
        self._target = target
        self._timeout_s = timeout_s
        self._on_end = on_end
        self._salt = secrets.token_hex(8)  # random rather than seeded, so that no earlier run has warmed the cache
        self._began = 0.0

    async def offer(self, requests: Sequence[PlannedRequest], concurrency: int, open_loop: bool = True) -> None:
        """In an open loop, waiting for a slot counts as latency. In a closed loop, a request is due once it has one."""
        slots = asyncio.Semaphore(concurrency)
        slot_freed_s = 0.0  # when a request last got a slot that it had waited for
        cpu_began_s = time.process_time()
        self._began = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    await asyncio.sleep(request.at_s - self._now())
                    must_wait = slots.locked()
                    await slots.acquire()
                    if must_wait:
                        slot_freed_s = self._now()
                    due_s = request.at_s if open_loop else self._now()
                    result = RequestResult(request, due_s, held=open_loop and slot_freed_s > request.at_s)
                    self.results.append(result)
                    task = tasks.create_task(self._send(result, max(due_s, slot_freed_s)))
                    task.add_done_callback(lambda _: slots.release())
        finally:
            self.duration_s = self._now()
            self.cpu_s = time.process_time() - cpu_began_s

    async def _send(self, result: RequestResult, sendable_s: float) -> None:
        prompt = result.request.prompt(self._salt)
        result.late_s = max(0, self._now() - sendable_s)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._read_stream(result, prompt)
        except TimeoutError:
            result.failure = Failure("timeout", f"not finished after {self._timeout_s:g} s")
        except Failure as failure:
            result.failure = Failure(failure.kind, failure.message)  # without the traceback, which holds the prompt
        result.end_s = self._now()
        self._on_end(result)

    async def _read_stream(self, result: RequestResult, prompt: str) -> None:
        times = result.message_times_s
        async with contextlib.aclosing(self._target.ask(prompt, result.request.answer_tokens)) as stream:
            async for event in stream:
                if isinstance(event, Tokens):
                    if not times:
                        result.first_tokens = event.count
                    result.streamed_tokens += event.count or 1
                    times.append(self._now())
                else:
                    result.usage = event
        if not result.tokens:
            raise Failure("empty", "the answer had no tokens")
        if not times:  # the server counted tokens, but none of them had any text
            times.append(self._now())

    def _now(self) -> float:
        return time.perf_counter() - self._began
