"""Computes steps, in the order of their submission."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from torch import Tensor

from baton.core.request import MAX_TOP_LOGPROBS
from baton.core.step import Step, StepResult
from baton.engine.batch import Batch
from baton.engine.steering import Steering
from baton.kernels.protocol import KvCache
from baton.models.decoder import Decoder


class Runner(Protocol):
    depth: int  # how many steps it pays to have in flight

    def submit(self, step: Step) -> Future[StepResult]: ...


class LocalRunner:
    """Runs a model in this process."""

    depth = 1

    def __init__(self, decoder: Decoder, cache: KvCache, batch: Batch, steering: Steering, sampleable: int) -> None:
        def compute() -> tuple[Tensor, Tensor] | None:
            logits = decoder.forward(batch.inputs, cache)
            if logits is None:
                return None
            return decoder.kernels.sample(
                logits, sampleable, batch.sampling, steering.edits, batch.inputs.outputs, 1 + MAX_TOP_LOGPROBS
            )

        self._compute = decoder.kernels.capture(compute)
        self._batch = batch
        self._steering = steering
        self._previous_tokens: Sequence[int] = ()
        self._thread = ThreadPoolExecutor(1, "baton-runner")

    def submit(self, step: Step) -> Future[StepResult]:
        return self._thread.submit(self._run, step)

    def _run(self, step: Step) -> StepResult:
        self._batch.load(step, self._previous_tokens)
        errors = self._steering.load(step)
        sampled = self._compute()
        if sampled is None:
            return StepResult(())
        tokens, logprobs = (tensor.numpy() for tensor in sampled)
        self._previous_tokens = tokens[: len(step.sample_rows), 0].tolist()
        reported = {
            row: list(zip(tokens[row, : 1 + count].tolist(), logprobs[row, : 1 + count].tolist(), strict=True))
            for row, count in enumerate(self._batch.sampling.logprob_counts[: len(step.sample_rows)].tolist())
            if count >= 0
        }
        return StepResult(self._previous_tokens, reported, self._steering.advance(self._previous_tokens) | errors)
