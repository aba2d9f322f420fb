"""A LoRA adapter's matrices, by the weight of the decoder that each adds to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.core.adapters import AdapterRef
from baton.models.spec import Site


@dataclass(frozen=True)
class Delta:
    """Adds `scale * x @ a.T @ b.T` to some of a matrix's outputs. The tensors are on the host, as they were stored."""

    part: int  # in qkv: 0 for queries, 1 for keys, 2 for values. In a gated up: 0 for the gate, 1 for the rest
    a: Tensor  # [rank, inputs]
    b: Tensor  # [the part's outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    ref: AdapterRef
    deltas: Mapping[tuple[int, Site], Sequence[Delta]]  # by layer and site; what the adapter leaves alone is absent
