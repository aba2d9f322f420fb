"""How a worker's ranks divide a model among them, by tensor and pipeline parallelism."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Box:
    """A part of every KV block: some of its layers, and some of their KV heads."""

    layers: range
    heads: range


@dataclass(frozen=True)
class Rank:
    """Where one rank listens, and what it holds."""

    address: str  # where the worker's other ranks can dial it
    box: Box
    beside_leader: bool = True  # if it is on the leader's host, other workers dial it by the leader's host name


@dataclass(frozen=True)
class Shard:
    """One rank's place in its worker.

    Rank 0 is the leader. It is in the last stage, so tokens are drawn in the process that holds the requests.
    """

    tensor: int = 1  # ranks in each stage
    pipeline: int = 1  # stages
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def stage(self) -> int:
        return self.pipeline - 1 - self.rank // self.tensor

    @property
    def index(self) -> int:
        """The rank's index within its stage."""
        return self.rank % self.tensor

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.pipeline - 1

    def all_ranks(self) -> list["Shard"]:
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    def layers(self, total: int) -> range:
        """Leftover layers go to the earlier stages, since the last stage also has the output head."""
        each, leftover = divmod(total, self.pipeline)
        first = self.stage * each + min(self.stage, leftover)
        count = each + 1 if self.stage < leftover else each
        return range(first, first + count)

    def kv_heads(self, total: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold the same head."""
        first = self.index * total // self.tensor
        return range(first, first + max(1, total // self.tensor))

    def share(self, total: int) -> range:
        """Returns this rank's slice of `total`. Slices are equally long, so the last may reach past the end."""
        each = -(-total // self.tensor)
        return range(self.index * each, (self.index + 1) * each)

    def box(self, layers: int, kv_heads: int) -> Box:
        return Box(self.layers(layers), self.kv_heads(kv_heads))
