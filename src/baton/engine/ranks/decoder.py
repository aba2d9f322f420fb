"""One rank's part of the forward pass: the decoder, with collectives where its parts meet."""

from functools import partial

import torch
from torch import Tensor

from baton.engine.ranks.world import World
from baton.kernels.protocol import Kernels, KvCache
from baton.models.decoder import Decoder, Inputs, LastStep
from baton.models.sharding import Sharding
from baton.models.weights import Weights


class RankDecoder(Decoder):
    """Between two branches, every rank of a stage has the whole of x."""

    def __init__(
        self, world: World, division: Sharding, weights: Weights, kernels: Kernels, max_model_len: int
    ) -> None:
        super().__init__(division.spec.within(max_model_len), weights, kernels, max_model_len)
        self._world = world
        self._shard = world.shard
        self._sums = division.sums
        self._gathers = world.shard.tensor > 1 and not division.sums
        self._yields_logits = world.shard.is_last

    def forward(self, inputs: Inputs, cache: KvCache) -> Tensor:
        x = super().forward(inputs, cache)
        if not self._shard.is_last:
            self.kernels.exchange(x, 0, inputs.rows.count, lambda x, _: self._world.pass_on(x))
        return x

    def _embed(self, inputs: Inputs) -> Tensor:
        if self._shard.is_first:
            return super()._embed(inputs)
        k, ids = self.kernels, inputs.token_ids
        like = ids.new_empty(len(ids), 0, dtype=k.activation_dtype(self._weights.dtype))
        return k.exchange(like, self._spec.hidden_size, inputs.rows.count, lambda _, x: self._world.take_over(x))

    def _look_up(self, ids: Tensor, count: Tensor) -> Tensor:
        """Each rank looks up something for every token, and the result of the one that holds it counts."""
        if self._shard.tensor == 1:
            return super()._look_up(ids, count)
        own = self._shard.share(self._spec.vocab_size)

        def localise(ids: Tensor, out: Tensor) -> None:
            out.copy_((ids - own.start).clamp(0, len(own) - 1))

        def pick(x: Tensor, out: Tensor) -> None:
            holders = (ids[: len(x)] // len(own)).clamp(min=0).long()  # a row that only pads may hold any id
            out.copy_(self._world.gather(x).gather(0, holders[None, :, None].expand(1, *x.shape))[0])

        x = super()._look_up(self.kernels.exchange(ids[:, None], 1, count, localise)[:, 0], count)
        return self.kernels.exchange(x, x.shape[1], count, pick)

    def _score(self, x: Tensor, count: Tensor) -> Tensor:
        scores = super()._score(x, count)
        return self._side_by_side(scores, count, self._spec.vocab_size) if self._shard.tensor > 1 else scores

    def _joined(self, x: Tensor, count: Tensor) -> Tensor:
        return self._side_by_side(x, count, x.shape[1] * self._shard.tensor) if self._gathers else x

    def _finish(self, last_step: LastStep, count: Tensor, residual: Tensor | None) -> Tensor:
        k, hidden = self.kernels, self._spec.hidden_size
        if self._sums:
            return k.exchange(last_step(count, None), hidden, count, partial(self._add_up, residual))
        if not self._gathers:
            return last_step(count, residual)
        own = self._shard.share(hidden)
        if residual is not None:
            residual = k.exchange(residual, len(own), count, partial(_copy_columns, own.start))
        return self._side_by_side(last_step(count, residual), count, hidden)

    def _add_up(self, residual: Tensor | None, part: Tensor, out: Tensor) -> None:
        """The residual comes last, or every hop of the sum would round at its much greater size."""
        self._world.add_up(part)
        out.copy_(part) if residual is None else torch.add(part, residual[: len(part)], out=out)

    def _side_by_side(self, x: Tensor, count: Tensor, width: int) -> Tensor:
        def fill(x: Tensor, out: Tensor) -> None:
            _copy_columns(0, torch.cat(list(self._world.gather(x)), dim=1), out)

        return self.kernels.exchange(x, width, count, fill)


def _copy_columns(first: int, x: Tensor, out: Tensor) -> None:
    out.copy_(x[:, first : first + out.shape[1]])
