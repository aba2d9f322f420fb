"""The collectives that a worker's ranks use, on torch.distributed."""

import datetime
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from baton.core.errors import StartupError
from baton.core.layout import Shard
from baton.engine.ranks.messages import decode, encode

T = TypeVar("T")

# Ranks wait here for requests, and for each other's loading. It is not by waiting that they learn of a death.
_FOR_EVER = datetime.timedelta(days=3650)


def _collect(value: T, group: Any) -> list[T]:
    """Not by all_gather_object, which unpickles whatever comes."""
    message, sizes = encode(value), torch.zeros(dist.get_world_size(), 1, dtype=torch.int64)
    dist.all_gather(list(sizes), torch.tensor([len(message)]), group)
    ours = torch.frombuffer(bytearray(message.ljust(int(sizes.max()))), dtype=torch.uint8)  # decoding stops at its end
    dist.all_gather(everyone := [torch.empty_like(ours) for _ in sizes], ours, group)
    return [decode(theirs.numpy().tobytes()) for theirs in everyone]


def check_same(values: Mapping[str, object], group: Any = None) -> None:
    everyone = _collect(values, group)
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs.get(name) != value:
                raise StartupError(
                    f"{name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}; every rank needs the same"
                )


class World:
    """Every rank makes one, once it has joined the default process group, which is gloo's, and chosen its GPU."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        backend = "nccl" if device.type == "cuda" else "gloo"
        stages = [list(range(first, first + shard.tensor)) for first in range(0, shard.ranks, shard.tensor)]
        lines = [list(range(index, shard.ranks, shard.tensor)) for index in range(shard.tensor)]
        self._stage, self._line = (
            dist.new_subgroups_by_enumeration(ranks, _FOR_EVER, backend)[0] for ranks in (stages, lines)
        )
        self._hosts = dist.new_group(timeout=_FOR_EVER, backend="gloo")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's, in order. Only until steps begin."""
        return _collect(value, self._hosts)

    def check_same(self, values: Mapping[str, object]) -> None:
        check_same(values, self._hosts)

    def post(self, message: bytes, rank: int) -> list[Any]:
        """Returns at once, with what must be kept and waited for."""
        parts = (torch.tensor([len(message)]), torch.frombuffer(bytearray(message), dtype=torch.uint8))
        return [dist.isend(part, rank, self._hosts) for part in parts]

    def next_message(self) -> bytes:
        """From the leader."""
        dist.recv(size := torch.zeros(1, dtype=torch.int64), 0, self._hosts)
        dist.recv(message := torch.empty(int(size), dtype=torch.uint8), 0, self._hosts)
        return message.numpy().tobytes()

    def gather(self, part: Tensor) -> Tensor:
        """[rank of this stage, ...]."""
        parts = part.new_empty(self.shard.tensor, *part.shape)
        if self._has_rows(part):
            dist.all_gather(list(parts), part, self._stage)
        return parts

    def add_up(self, part: Tensor) -> None:
        """In place, over this stage, in an order of the library's choosing."""
        if self._has_rows(part):
            dist.all_reduce(part, group=self._stage)

    def pass_on(self, x: Tensor) -> None:
        if len(x):
            dist.send(x, self.shard.rank - self.shard.tensor, self._line)

    def take_over(self, x: Tensor) -> None:
        if len(x):
            dist.recv(x, self.shard.rank + self.shard.tensor, self._line)

    def _has_rows(self, part: Tensor) -> bool:
        """If not, the ranks meet all the same: the leader takes a step's end to mean that all have stored their KV."""
        if not len(part):
            dist.barrier(self._stage)
        return bool(len(part))
