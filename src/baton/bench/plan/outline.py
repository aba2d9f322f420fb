"""A model as far as it can be known without downloading its weights."""

from collections.abc import Set
from dataclasses import replace
from typing import NoReturn

import torch

from baton.core.layout import Shard
from baton.engine.config import EngineConfig
from baton.kernels.quantized import Packing
from baton.models.config import ModelConfig, read_config
from baton.models.folder import open_model
from baton.models.formats import open_safetensors
from baton.models.gguf.tensors import GgufTensors
from baton.models.loading import WeightFiles
from baton.models.quantized_checkpoint import group_and_misfit
from baton.models.quantizing import INT8
from baton.models.sharding import Sharding
from baton.models.tensors import Tensors
from baton.models.weights import Inventory


class Outline:
    """From the headers of a GGUF file or of weights that are on this disk, and otherwise from the config."""

    def __init__(self, config: EngineConfig) -> None:
        self._folder = folder = replace(open_model(config), snapshot=None)  # so that nothing more can be fetched
        self._model = model = read_config(folder)
        self._files: dict[str, WeightFiles] = {}
        self._sizes: dict[tuple[str, int, Shard], int] = {}
        self._tensors: Tensors
        self.spec = model.spec
        if folder.gguf:
            self._tensors = GgufTensors(folder.gguf, folder.path, model)
        elif folder.has_weights(model.naming.spare):
            self._tensors = open_safetensors(folder, model)
        else:
            self._tensors = _Implied(model)

    def files(self, quantization: str | None) -> WeightFiles:
        if (name := quantization or "") not in self._files:
            self._files[name] = WeightFiles(self._folder, self._model, name, self._tensors)
        return self._files[name]

    def weight_bytes(self, quantization: str | None, dense_bytes: int, shard: Shard) -> int:
        if (key := (quantization or "", dense_bytes, shard)) not in self._sizes:
            self._sizes[key] = self.files(quantization).weight_bytes(dense_bytes, Sharding(self.spec, shard))
        return self._sizes[key]


class _Implied:
    """See `Tensors`: those that a config implies. Quantizers are taken to have spared the tables and the routers."""

    stamp = bytes(16)

    def __init__(self, model: ModelConfig) -> None:
        self._model, naming = model, model.naming
        (inventory := Inventory(model.spec, naming, naming.prefixes[0])).walk()
        if not model.spec.tied_head:
            inventory.table(naming.heads[-1])
        self._shapes = inventory.shapes
        self._spared = tuple(f".{each}" for each in (naming.embedding, naming.positions, naming.router, *naming.heads))
        guess = "the checkpoint is not on this disk, so every layer is taken to be quantized as its config says"
        self.notes = [guess] if model.quantization else []

    @property
    def names(self) -> Set[str]:
        return self._shapes.keys()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """They agree with the config, having come from it."""

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def packing(self, name: str) -> Packing | None:
        module, quantization = name.removesuffix(".weight"), self._model.quantization
        if not quantization or f".{module}".endswith(self._spared) or not (scheme := quantization.scheme(module)):
            return None
        group, misfit = group_and_misfit(scheme, self._shapes[name][0 if self._model.naming.transposed else 1])
        return (
            INT8 if misfit else Packing(scheme.bits, group, symmetric=scheme.symmetric, order="some" * scheme.act_order)
        )

    def read(self, name: str) -> NoReturn:
        raise LookupError(f"{name} has not been downloaded")

    digest = read
