"""Turns the bytes of a PEFT adapter into tensors."""

import torch
from torch import Tensor

from baton.core.adapters import AdapterRef
from baton.core.errors import StartupError
from baton.models.adapter_weights import AdapterWeights, Delta
from baton.models.checkpoint import DTYPES
from baton.models.config import ModelConfig
from baton.models.peft import MAX_RANK, open_adapter
from baton.models.peft.files import TensorEntry
from baton.models.spec import Site


def read_adapter(ref: AdapterRef, model: ModelConfig, max_rank: int = MAX_RANK) -> AdapterWeights:
    """The tensors are the bytes that were hashed, so later changes to the files do not affect them."""
    files = open_adapter(ref.source, model, ref.revision, max_rank=max_rank, keep=True)
    if files.ref.digest != ref.digest:
        raise StartupError(f"the adapter {ref.source} has changed since it was loaded; load it again")
    deltas: dict[tuple[int, Site], list[Delta]] = {}
    for lora, a_bytes, b_bytes in files.contents:
        module = lora.target
        a = _tensor(lora.a, a_bytes)
        b = _tensor(lora.b, b_bytes)
        for part, rows in zip(module.parts, b.split(list(module.parts.values())), strict=True):
            deltas.setdefault((module.layer, module.site), []).append(Delta(part, a, rows, lora.scale))
    return AdapterWeights(ref, deltas)


def _tensor(entry: TensorEntry, content: bytearray) -> Tensor:
    return torch.frombuffer(content, dtype=DTYPES[entry.dtype]).view(entry.shape)
