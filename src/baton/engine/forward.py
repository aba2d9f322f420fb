"""The model's computation for a step of any size: captured for small ones, which are padded, and eager for the rest."""

import itertools
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from baton.core.request import MAX_TOP_LOGPROBS
from baton.core.step import Step
from baton.engine.input_batch import InputBatch
from baton.kernels.protocol import KvCache, LogitEdits
from baton.models.adapter_memory import AdapterMemory
from baton.models.decoder import Decoder

SAMPLE_WIDTH = 1 + MAX_TOP_LOGPROBS
# Above these, launching a step takes less time than running it. Padding costs little below, where weights are the load.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def buckets_for(max_rows: int, pads: bool) -> list[int]:
    """The row counts to capture. One is enough where rows that are not live cost nothing."""
    largest = min(max_rows, _BUCKETS[-1]) if pads else max_rows
    return [*(rows for rows in _BUCKETS if pads and rows < largest), largest]


class Pass(NamedTuple):
    """In two parts, because sampling may depend on the last step's tokens in ways that only the host knows."""

    forward: Callable[[], None]
    sample: Callable[[], tuple[Tensor, Tensor]]  # token ids and logprobs, which the next pass may overwrite


@dataclass(frozen=True)
class ForwardPasses:
    decoder: Decoder
    cache: KvCache
    batch: InputBatch
    edits: LogitEdits
    sampleable: int
    adapters: AdapterMemory | None = None
    # By row count, and whether any row has an adapter: a step without runs just what it would on a plain worker.
    _captured: dict[tuple[int, bool], Pass] = field(default_factory=dict)

    def warm_up(self) -> None:
        """Compile and capture all that a step can need, and take the most memory that one can. No row is live."""
        batch, kernels, samples = self.batch, self.decoder.kernels, self.decoder.has_head
        (chained := Step()).add_rows([~0], 0, array("i"))
        batch.load(chained)
        batch.load(Step())
        kinds = (True, False) if self.adapters else (False,)
        # Largest first, so that the smaller reuse its memory.
        for rows, adapted in itertools.product(reversed(buckets_for(batch.max_rows, kernels.pads)), kinds):
            forward, sample = self._eager(rows, min(rows, batch.max_samples), adapted)
            captured = Pass(kernels.capture(forward), kernels.capture(sample) if samples else sample)
            self._captured[rows, adapted] = captured
        for forward, sample in [*self._captured.values(), self.sized(batch.max_rows, batch.max_samples, kinds[0])]:
            forward()
            if samples:
                batch.remember(sample()[0][:, 0])

    def load(self, step: Step) -> Pass:
        """Put a step and its adapters in place, and return what computes it."""
        if step.adapters:
            assert self.adapters
            self.adapters.hold(step.adapters)
        self.batch.load(step)
        return self.sized(len(step.token_ids), len(step.sample_rows), bool(step.adapters))

    def sized(self, rows: int, samples: int, adapted: bool = False) -> Pass:
        bucket = min((size for size, _ in self._captured if size >= rows), default=0)
        return self._captured[bucket, adapted] if bucket else self._eager(rows, max(1, samples), adapted)

    def _eager(self, rows: int, samples: int, adapted: bool) -> Pass:
        decoder, (inputs, sampling) = self.decoder, self.batch.views(rows, samples, adapted)
        hidden = Tensor()  # once `forward` is captured, each replay writes this same tensor

        def forward() -> None:
            nonlocal hidden
            hidden = decoder.forward(inputs, self.cache)

        def sample() -> tuple[Tensor, Tensor]:
            logits = decoder.logits(hidden, inputs.outputs.count)
            return decoder.kernels.sample(logits, self.sampleable, sampling, self.edits, inputs.outputs, SAMPLE_WIDTH)

        return Pass(forward, sample)
