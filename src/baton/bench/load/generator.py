"""Sends each order at its time, whatever has become of the earlier ones, and notes when the answer's pieces come."""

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
class Answer:
    """Times are in seconds since the run began."""

    order: PlannedRequest
    due_s: float  # latencies count from here
    held: bool = False  # it had to wait for a place under the concurrency cap
    late_s: float = 0  # by the generator's own fault
    message_times_s: "array[float]" = field(default_factory=lambda: array("d"))
    first_tokens: int | None = None  # in the first message, if the server says
    streamed_tokens: int = 0  # a message that does not say counts as one
    usage: Usage = field(default_factory=Usage)
    failure: Failure | None = None
    end_s: float | None = None  # none if the run was stopped first

    @property
    def tokens(self) -> int:
        return self.usage.answer_tokens or self.streamed_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens or self.order.prompt_tokens

    @property
    def first_token_s(self) -> float:
        return self.message_times_s[0] - self.due_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.message_times_s)]

    @property
    def inter_token_s(self) -> float | None:
        """The mean, over the tokens after the first message. There is none for an answer that came in one."""
        times = self.message_times_s
        later_tokens = self.tokens - (self.first_tokens or max(1, round(self.tokens / len(times))))
        return (times[-1] - times[0]) / later_tokens if len(times) > 1 and later_tokens > 0 else None


class Generator:
    """Of one run. If `offer` is cancelled, what was measured until then stays."""

    def __init__(self, target: Target, timeout_s: float, on_end: Callable[[Answer], object] = lambda _: None) -> None:
        self.answers: list[Answer] = []
        self.duration_s = self.cpu_s = 0.0
        self._target = target
        self._timeout_s = timeout_s
        self._on_end = on_end
        self._salt = secrets.token_hex(8)  # not from the seed: no earlier run or command may have warmed the cache
        self._began = 0.0

    async def offer(self, orders: Sequence[PlannedRequest], concurrency: int, open_loop: bool = True) -> None:
        """In an open loop, the wait for a place counts as latency. In a closed one, an order is due when it has one."""
        places, cpu_s, freed_s = asyncio.Semaphore(concurrency), time.process_time(), 0.0
        self._began = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for order in orders:
                    await asyncio.sleep(order.at_s - self._now())
                    full = places.locked()
                    await places.acquire()
                    freed_s = self._now() if full else freed_s
                    answer = Answer(order, order.at_s if open_loop else self._now(), open_loop and freed_s > order.at_s)
                    self.answers.append(answer)
                    task = tasks.create_task(self._follow(answer, max(answer.due_s, freed_s)))
                    task.add_done_callback(lambda _: places.release())
        finally:
            self.duration_s, self.cpu_s = self._now(), time.process_time() - cpu_s

    async def _follow(self, answer: Answer, free_s: float) -> None:
        prompt = answer.order.prompt(self._salt)
        answer.late_s = max(0, self._now() - free_s)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._listen(answer, prompt)
        except TimeoutError:
            answer.failure = Failure("timeout", f"not finished after {self._timeout_s:g} s")
        except Failure as failure:
            answer.failure = Failure(failure.kind, failure.message)  # without the traceback, which holds the prompt
        answer.end_s = self._now()
        self._on_end(answer)

    async def _listen(self, answer: Answer, prompt: str) -> None:
        times = answer.message_times_s
        async with contextlib.aclosing(self._target.ask(prompt, answer.order.answer_tokens)) as stream:
            async for event in stream:
                if isinstance(event, Tokens):
                    answer.first_tokens = answer.first_tokens if times else event.count
                    answer.streamed_tokens += event.count or 1
                    times.append(self._now())
                else:
                    answer.usage = event
        if not answer.tokens:
            raise Failure("empty", "the answer had no tokens")
        if not times:  # none of its tokens has a text
            times.append(self._now())

    def _now(self) -> float:
        return time.perf_counter() - self._began
