"""Computes steps, in the order of their submission."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch

from baton.core.errors import StartupError, non_finite_logits
from baton.core.step import Step, StepResult
from baton.engine import microbatches
from baton.engine.devices import Fence
from baton.engine.forward import SAMPLE_WIDTH, ForwardPasses
from baton.engine.input_batch import logprob_count
from baton.engine.logits_processor import LogitsProcessor

log = logging.getLogger(__name__)


class Runner(Protocol):
    depth: int  # how many steps it pays to have in flight

    def submit(self, step: Step) -> Future[StepResult]: ...

    def close(self) -> None:
        """Wait for the steps in flight."""


class LocalRunner:
    """Runs a model in this process.

    One thread launches steps, and at a depth of 2 another collects their results. A step's forward pass is queued
    while the step before still runs. Only its sampler waits for that step's result, and the device is busy meanwhile.
    """

    def __init__(self, passes: ForwardPasses, steering: LogitsProcessor, depth: int, halves: bool = True) -> None:
        """`halves` lets it retry a step in parts, which one of several ranks could not do by itself."""
        self.depth = depth
        self._halves = halves
        self._passes = passes
        self._batch = passes.batch
        self._steering = steering
        device, size = passes.decoder.kernels.device, (passes.batch.max_samples, SAMPLE_WIDTH)
        self._tokens, self._logprobs = (  # where a device's results are copied to
            torch.zeros(size, dtype=dtype, pin_memory=device.type == "cuda") for dtype in (torch.int32, torch.float32)
        )
        self._results = self._tokens.numpy(), self._logprobs.numpy()
        self._results_are_here = not passes.decoder.kernels.pads
        self._done = Fence(device)
        self._latest: Future[StepResult] = Future()
        self._latest.set_result(StepResult(()))
        self._launcher = ThreadPoolExecutor(1, "baton-launcher")
        self._collector = ThreadPoolExecutor(1, "baton-collector")
        self._launcher.submit(passes.warm_up).result()  # cuBLAS sets itself up for each thread

    def submit(self, step: Step) -> Future[StepResult]:
        before = self._latest
        if self.depth == 1:
            self._latest = self._begin(lambda: self._launch(step, before)(), before)
        else:
            launched = self._launcher.submit(self._launch, step, before)
            self._latest = self._collector.submit(lambda: launched.result()())
        return self._latest

    def close(self) -> None:
        self._launcher.shutdown()
        self._collector.shutdown()

    def _begin(self, work: Callable[[], StepResult], before: Future[StepResult]) -> Future[StepResult]:
        """An idle launcher gets the GIL first, or the cores would wait while the last step's tokens are sent."""
        if not before.done():
            return self._launcher.submit(work)
        (begun := threading.Lock()).acquire()

        def announced() -> StepResult:
            begun.release()
            return work()

        result = self._launcher.submit(announced)
        begun.acquire()
        return result

    def _launch(self, step: Step, before: Future[StepResult]) -> Callable[[], StepResult]:
        """Returns what waits for the result."""
        try:
            return self._launch_whole(step, before)
        except torch.OutOfMemoryError as error:
            if not (self._halves and (middle := microbatches.middle(step))):
                raise StartupError("the GPU has no memory left for a step; lower --gpu-memory-utilization") from error
        # Not in the handler, whose traceback holds the failed attempt's tensors. Storing a row's KV twice is harmless.
        log.warning(
            "a step of %d tokens ran out of GPU memory, and is computed in halves; if this recurs, lower "
            "--gpu-memory-utilization",
            len(step.token_ids),
        )
        halves = microbatches.cut(step, middle, before.result().tokens)
        result = microbatches.join(*(self._launch(half, before)() for half in halves))
        self._batch.remember(torch.tensor(result.tokens, dtype=torch.int32))
        return lambda: result

    def _launch_whole(self, step: Step, before: Future[StepResult]) -> Callable[[], StepResult]:
        samples = len(step.sample_rows)
        (own := self._passes.load(step)).forward()
        before.result()  # from here on, nothing else uses the steering, its edits, the fence or the results' buffers
        errors = self._steering.load(step)
        tokens, logprobs = self._results
        if samples and self._results_are_here:  # with cold caches, each call into torch would cost 20 microseconds
            tokens, logprobs = (tensor.numpy() for tensor in own.sample())
            self._batch.remember(tokens[:samples, 0])
        elif samples:
            sampled = own.sample()
            self._batch.remember(sampled[0][:samples, 0])
            for target, source in zip((self._tokens, self._logprobs), sampled, strict=True):
                target[:samples].copy_(source[:samples], non_blocking=True)
        self._done.set()

        def collect() -> StepResult:
            self._done.wait()
            chosen = tokens[:samples, 0].tolist()
            reported = {
                row: list(zip(tokens[row, : 1 + count].tolist(), logprobs[row, : 1 + count].tolist(), strict=True))
                for row, count in enumerate(map(logprob_count, step.sample_requests, step.sample_targets))
                if count >= 0
            }
            not_finite = np.isnan(logprobs[:samples, 0]).nonzero()[0].tolist()
            failures = {sample: non_finite_logits() for sample in not_finite}
            return StepResult(chosen, reported, self._steering.advance(chosen) | errors | failures)

        return collect
