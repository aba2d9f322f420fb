"""How a worker's ranks divide a model among them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Box:
    """A part of every KV block."""

    layers: range
    heads: range


@dataclass(frozen=True)
class Rank:
    """Where one rank listens, and what it holds."""

    address: str  # which the worker's other ranks can dial
    box: Box
    beside_leader: bool = True  # on its host, so other workers dial the host by which they reached the leader


@dataclass(frozen=True)
class Shard:
    """One rank's place. Rank 0 leads the worker, and is in the last stage, so tokens are drawn where requests are."""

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
        """Within its stage."""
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
        """Any that are left over go to the earlier stages, since the last also has the head."""
        each, over = divmod(total, self.pipeline)
        return range(*(stage * each + min(stage, over) for stage in (self.stage, self.stage + 1)))

    def kv_heads(self, total: int) -> range:
        """With fewer heads than ranks, neighbours hold the same one."""
        first = self.index * total // self.tensor
        return range(first, first + max(1, total // self.tensor))

    def share(self, total: int) -> range:
        """Of equal length on every rank, so the last ones may reach past `total`."""
        each = -(-total // self.tensor)
        return range(self.index * each, (self.index + 1) * each)

    def box(self, layers: int, kv_heads: int) -> Box:
        return Box(self.layers(layers), self.kv_heads(kv_heads))
