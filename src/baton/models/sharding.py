"""Which part of each weight a rank holds. Needs no torch.

Ranks divide the heads and the MLP's units. The two matrices that bring those together again, `attention_out` and
`down`, can be divided in two ways. By outputs, each number is computed whole by one rank, from gathered inputs, and has
the bits that a single rank would give it. By inputs, ranks add up partial sums, which takes half as many collectives.
"""

from dataclasses import dataclass, replace

from baton.core.layout import Shard
from baton.models.spec import ModelSpec, Site

_OUTPUT_PROJECTIONS: tuple[Site, ...] = ("attention_out", "down")


@dataclass(frozen=True)
class Sharding:
    whole: ModelSpec
    shard: Shard = Shard()  # noqa: RUF009 (it is frozen)
    sums: bool = False  # whether `attention_out` and `down` are divided by inputs

    @property
    def layers(self) -> range:
        return self.shard.layers(len(self.whole.layers))

    @property
    def spec(self) -> ModelSpec:
        """The spec of this rank's layers, heads and MLP units alone."""
        whole = self.whole
        ranks = self.shard.tensor
        layers = tuple(replace(whole.layers[i], mlp_size=whole.layers[i].mlp_size // ranks) for i in self.layers)
        kv_heads = len(self.shard.kv_heads(whole.kv_heads))
        return replace(whole, layers=layers, heads=whole.heads // ranks, kv_heads=kv_heads)

    def outputs(self, site: Site, part: int, total: int) -> range:
        if site == "qkv" and part:
            heads = self.shard.kv_heads(self.whole.kv_heads)
            return range(heads.start * self.whole.head_dim, heads.stop * self.whole.head_dim)
        return range(total) if site in _OUTPUT_PROJECTIONS and self.sums else self.shard.share(total)

    def inputs(self, site: Site, total: int) -> range:
        return self.shard.share(total) if site in _OUTPUT_PROJECTIONS and self.sums else range(total)
