"""Reads tensors from safetensors files, one at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.core.errors import StartupError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
                        header = tensors.get_slice(name)
                        self._headers[name] = (file, tuple(header.get_shape()), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{file} is damaged or cut short ({error}); download it again") from error

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._headers:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        if (stored := self._headers[name][2]) not in _DTYPES:
            raise StartupError(f"the tensor {name} is {stored}; Baton reads {', '.join(_DTYPES)}")
        return _DTYPES[stored]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        self.dtype(name)
        if (stored := self._headers[name][1]) != shape:
            raise StartupError(f"the tensor {name} has shape {list(stored)}, but config.json implies {list(shape)}")

    def read(self, name: str) -> Tensor:
        """The tensor maps the file afresh, so its pages are let go with it."""
        with safe_open(self._headers[name][0], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor

    def digest(self, name: str) -> bytes:
        return xxhash.xxh3_128_digest(self.read(name).view(torch.uint8).numpy().data)
