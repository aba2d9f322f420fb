"""The model's computation for a step of any size.

On a GPU, a small step is padded to a captured size and replayed as a CUDA graph, and a larger one runs eagerly.
On a CPU nothing is padded: steps of every size replay the same recorded list of C++ kernel calls, which is the CPU's
counterpart of a CUDA graph. Those kernels skip the unused rows.
"""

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
# The row counts that a GPU captures. Up to the largest, reading the weights dominates, so padding costs little. Above
# it, launching the kernels takes less time than running them, so capturing gains little.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def buckets_for(max_rows: int, pads_steps: bool) -> list[int]:
    """Returns the row counts to capture. Kernels that do not pad skip unused rows, so one capture is enough."""
    if not pads_steps:
        return [max_rows]
    largest = min(max_rows, _BUCKETS[-1])
    return [*(rows for rows in _BUCKETS if rows < largest), largest]


class ForwardPass(NamedTuple):
    """A pass has two parts, because sampling may need a mask that the host computes from the previous step's tokens."""

    forward: Callable[[], None]
    sample: Callable[[], tuple[Tensor, Tensor]]  # returns token ids and logprobs, which the next pass may overwrite


@dataclass(frozen=True)
class ForwardPasses:
    decoder: Decoder
    cache: KvCache
    batch: InputBatch
    edits: LogitEdits
    sampleable: int  # token ids from this one on only pad the embedding table
    adapters: AdapterMemory | None = None
    # By row count, and by whether any row has an adapter. A step without adapters costs what it would without LoRA.
    _captured: dict[tuple[int, bool], ForwardPass] = field(default_factory=dict)

    def warm_up(self) -> None:
        """Compiles and captures all that a step can need, and reaches a step's peak memory. It writes no KV."""
        batch = self.batch
        kernels = self.decoder.kernels
        has_head = self.decoder.has_head

        chained = Step()  # It takes its token from the previous step, which needs kernels of its own.
        chained.add_rows([~0], 0, array("i"))
        batch.load(chained)
        batch.load(Step())

        has_adapters = self.adapters is not None
        # The largest is captured first, so that the smaller ones reuse its memory.
        for rows in reversed(buckets_for(batch.max_rows, kernels.pads_steps)):
            for with_lora in (True, False) if has_adapters else (False,):
                eager = self._eager(rows, min(rows, batch.max_samples), with_lora)
                forward = kernels.capture(eager.forward)
                sample = kernels.capture(eager.sample) if has_head else eager.sample
                self._captured[rows, with_lora] = ForwardPass(forward, sample)

        largest = self.sized(batch.max_rows, batch.max_samples, has_adapters)
        for forward_pass in [*self._captured.values(), largest]:
            forward_pass.forward()
            if has_head:
                tokens, _ = forward_pass.sample()
                batch.keep_for_next_step(tokens[:, 0])

    def prepare(self, step: Step) -> ForwardPass:
        """Writes a step and its adapters to the device, and returns the pass that computes it."""
        if step.adapters:
            assert self.adapters
            self.adapters.hold(step.adapters)
        self.batch.load(step)
        return self.sized(len(step.token_ids), len(step.sample_rows), bool(step.adapters))

    def sized(self, rows: int, samples: int, with_lora: bool = False) -> ForwardPass:
        """Returns the smallest captured pass that holds this many rows, or else an eager one."""
        bucket = min((size for size, _ in self._captured if size >= rows), default=0)
        return self._captured[bucket, with_lora] if bucket else self._eager(rows, max(1, samples), with_lora)

    def _eager(self, rows: int, samples: int, with_lora: bool) -> ForwardPass:
        decoder = self.decoder
        inputs, sampling = self.batch.views(rows, samples, with_lora)
        hidden = Tensor()  # Once `forward` is captured, each replay writes this same tensor.

        def forward() -> None:
            nonlocal hidden
            hidden = decoder.forward(inputs, self.cache)

        def sample() -> tuple[Tensor, Tensor]:
            logits = decoder.logits(hidden, inputs.sample_rows.count)
            return decoder.kernels.sample(
                logits, self.sampleable, sampling, self.edits, inputs.sample_rows, SAMPLE_WIDTH
            )

        return ForwardPass(forward, sample)
