"""The fixed buffers that a captured forward pass reads, and how a step is written into them."""

from collections.abc import Sequence

import numpy as np
import torch

from baton.core.step import DRAW, Step
from baton.kernels.protocol import Rows, SamplingRows
from baton.models.decoder import Inputs

# A smaller temperature is greedy in effect, and dividing by it could overflow.
_MIN_TEMPERATURE = 1e-6


def _integers(*size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.int32)


class Batch:
    def __init__(self, max_rows: int, max_samples: int, max_table_entries: int) -> None:
        tables = _integers(max_table_entries)
        rows, outputs = (Rows(_integers(), _integers(n), _integers(n), tables) for n in (max_rows, max_samples))
        self.inputs = Inputs(_integers(max_rows), rows, _integers(max_samples), outputs)
        self.sampling = SamplingRows(
            temperatures=torch.zeros(max_samples),
            top_ps=torch.zeros(max_samples),
            min_ps=torch.zeros(max_samples),
            top_ks=_integers(max_samples),
            seeds=torch.zeros(max_samples, dtype=torch.int64),
            choices=_integers(max_samples),
            logprob_counts=_integers(max_samples),
            targets=_integers(max_samples),
        )
        # numpy views of the same memory, which are several times quicker to write than tensors
        self._token_ids, self._tables = self.inputs.token_ids.numpy(), tables.numpy()
        self._output_indices = self.inputs.output_indices.numpy()
        self._rows, self._outputs = (
            [t.numpy() for t in (r.count, r.positions, r.table_starts)] for r in (rows, outputs)
        )
        self._settings = [tensor.numpy() for tensor in vars(self.sampling).values()]
        self._sampled_for: object = None

    def load(self, step: Step, previous_tokens: Sequence[int]) -> None:
        token_ids = [token if token >= 0 else previous_tokens[~token] for token in step.token_ids]
        self._token_ids[: len(token_ids)] = token_ids
        self._tables[: len(step.block_tables)] = step.block_tables
        self._output_indices[: len(step.sample_rows)] = step.sample_rows
        for (count, positions, table_starts), picked in ((self._rows, slice(None)), (self._outputs, step.sample_rows)):
            chosen = np.asarray(step.positions)[picked]
            count[...] = len(chosen)
            positions[: len(chosen)] = chosen
            table_starts[: len(chosen)] = np.asarray(step.table_starts)[picked]
        if (sampled_for := (step.sample_requests, step.sample_targets)) != self._sampled_for:
            self._load_settings(step)
            self._sampled_for = sampled_for

    def _load_settings(self, step: Step) -> None:
        settings = [
            (
                request.sampling.temperature if request.sampling.temperature >= _MIN_TEMPERATURE else 0,
                request.sampling.top_p,
                request.sampling.min_p,
                request.sampling.top_k,
                request.sampling.seed,
                request.choice,
                request.score_logprobs
                if target != DRAW
                else -1
                if request.top_logprobs is None
                else request.top_logprobs,
                target,
            )
            for request, target in zip(step.sample_requests, step.sample_targets, strict=True)
        ]
        for buffer, column in zip(self._settings, zip(*settings, strict=True), strict=False):
            buffer[: len(column)] = column
