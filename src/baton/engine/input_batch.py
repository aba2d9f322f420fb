"""The fixed buffers that a captured pass reads, and how a step is written into them."""

from dataclasses import fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.request import Request
from baton.core.step import DRAW, Step
from baton.engine.devices import Fence
from baton.kernels.protocol import Groups, Rows, SamplingRows
from baton.models.decoder import Inputs

# A smaller temperature is greedy in effect, and dividing by it could overflow.
_MIN_TEMPERATURE = 1e-6
_ALIGNMENT = 64
_SETTINGS = [field.name for field in fields(SamplingRows)]
_DTYPES = dict.fromkeys(("temperatures", "top_ps", "min_ps"), torch.float32) | {"seeds": torch.int64}  # else int32


class InputBatch:
    """A step is written on the host, and reaches the device in one copy, behind the steps that are still running."""

    def __init__(
        self, max_rows: int, max_samples: int, max_table_entries: int, device: torch.device, adapter_slots: int = 0
    ) -> None:
        self.max_rows, self.max_samples = max_rows, max_samples
        lengths = {
            **dict.fromkeys(("row_count", "sample_count"), 1),
            **dict.fromkeys(("token_ids", "positions", "table_starts"), max_rows),
            **dict.fromkeys(("sample_rows", "sample_positions", "sample_table_starts", *_SETTINGS), max_samples),
            **dict.fromkeys(("group_starts", "sample_group_starts"), adapter_slots and adapter_slots + 1),
            "group_order": adapter_slots and max_rows,
            "sample_group_order": adapter_slots and max_samples,
            "block_tables": max_table_entries,  # last, so that only the part in use need be copied
        }
        self._places: dict[str, slice] = {}
        end = 0
        for name, length in lengths.items():
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            self._places[name] = slice(start, end := start + length * _DTYPES.get(name, torch.int32).itemsize)
        self._staging = torch.zeros(end, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._memory = self._staging.to(device)  # on the CPU, the same tensor
        # numpy views are several times quicker to write than tensors
        self._host = {name: tensor.numpy() for name, tensor in self._carve(self._staging).items()}
        self._buffers = self._carve(self._memory)
        self._previous_tokens = torch.zeros(max_samples, dtype=torch.int32, device=device)
        self._uploaded = Fence(device)
        self._sampled_for: object = None

    def views(self, rows: int, samples: int, adapted: bool = False) -> tuple[Inputs, SamplingRows]:
        """The buffers, for steps of up to this size."""
        own = self._buffers

        def standing(count: Tensor, kind: str, size: int) -> Rows:
            groups = Groups(own[f"{kind}group_order"][:size], own[f"{kind}group_starts"]) if adapted else None
            where = (own[f"{kind}positions"][:size], own[f"{kind}table_starts"][:size], own["block_tables"])
            return Rows(count[0], *where, groups)

        inputs = Inputs(
            own["token_ids"][:rows],
            standing(own["row_count"], "", rows),
            own["sample_rows"][:samples],
            standing(own["sample_count"], "sample_", samples),
        )
        return inputs, SamplingRows(*(own[name][:samples] for name in _SETTINGS))

    def load(self, step: Step) -> None:
        self._uploaded.wait()
        host, rows, samples = self._host, len(step.token_ids), len(step.sample_rows)
        host["row_count"][0], host["sample_count"][0] = rows, samples
        for name in ("token_ids", "positions", "table_starts", "block_tables", "sample_rows"):
            values = getattr(step, name)
            host[name][: len(values)] = values
        for name in ("positions", "table_starts"):
            host[f"sample_{name}"][:samples] = host[name][np.asarray(step.sample_rows)]
        if step.adapters:
            slots = np.asarray(step.adapter_slots)
            self._group("", slots)
            self._group("sample_", slots[np.asarray(step.sample_rows)])
        if (sampled_for := (step.sample_requests, step.sample_targets)) != self._sampled_for:
            settings = map(_settings, step.sample_requests, step.sample_targets)
            for name, column in zip(_SETTINGS, zip(*settings, strict=True), strict=False):
                host[name][:samples] = column
            self._sampled_for = sampled_for

        if self._memory is not self._staging:
            used = self._places["block_tables"].start + 4 * len(step.block_tables)
            self._memory[:used].copy_(self._staging[:used], non_blocking=True)
            self._uploaded.set()
        if min(step.token_ids, default=0) < 0:  # those tokens never visit the host on their way from step to step
            ids = self._buffers["token_ids"][:rows]
            ids.copy_(torch.where(ids < 0, self._previous_tokens.index_select(0, (~ids).clamp(min=0)), ids))

    def remember(self, tokens: Tensor | NDArray[np.int32]) -> None:
        """Keep a step's tokens for the next."""
        if isinstance(tokens, Tensor):
            self._previous_tokens[: len(tokens)] = tokens
        else:
            self._previous_tokens.numpy()[: len(tokens)] = tokens

    def _group(self, kind: str, slots: NDArray[np.int32]) -> None:
        """Rows without an adapter sort first, ahead of every slot's start."""
        order, starts = slots.argsort(kind="stable"), self._host[f"{kind}group_starts"]
        self._host[f"{kind}group_order"][: len(slots)] = order
        starts[:] = slots[order].searchsorted(np.arange(len(starts)))

    def _carve(self, memory: Tensor) -> dict[str, Tensor]:
        return {name: memory[place].view(_DTYPES.get(name, torch.int32)) for name, place in self._places.items()}


def logprob_count(request: Request, target: int) -> int:
    """See `SamplingRows`."""
    if target != DRAW:
        return request.score_logprobs
    return -1 if request.top_logprobs is None else request.top_logprobs


def _settings(request: Request, target: int) -> tuple[float, ...]:
    """In the order of `SamplingRows`."""
    sampling = request.sampling
    temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
    filters = (sampling.top_p, sampling.min_p, sampling.top_k)
    return (temperature, *filters, sampling.seed, request.choice, logprob_count(request, target), target)
