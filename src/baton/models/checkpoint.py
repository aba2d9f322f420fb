"""Reads tensors from safetensors files, one at a time."""

from collections.abc import Iterable, KeysView, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.core.errors import StartupError
from baton.models.damage import way_to_replace

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
FLOATS = tuple(DTYPES)
# A file is mapped afresh after this much has been read, which lets go of its pages.
_MAPPED_BYTES = 64 << 20


class Checkpoint:
    """See `Tensors`."""

    def __init__(self, files: Sequence[Path], index: dict[str, str]) -> None:
        """Where `index` names a tensor's file, any copy in another is passed over."""
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        self._open: tuple[Path, Any] | None = None
        self._bytes_read = 0
        self.notes: list[str] = []
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
                        if file.name == Path(index.get(name, file.name)).name:
                            self._add(name, file, tensors.get_slice(name))
            except (OSError, SafetensorError) as error:
                way_out = "run `git lfs pull`" if _is_lfs_pointer(file) else way_to_replace(file)
                raise StartupError(f"{file} is damaged or cut short ({error}); {way_out}") from error

        self.stamp = stamp_of(files)

    @property
    def names(self) -> KeysView[str]:
        return self._headers.keys()

    def dtype(self, name: str) -> torch.dtype:
        self._check_type(name, FLOATS)
        return DTYPES[self._headers[name][2]]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._headers[name][1]

    def check(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> None:
        """`types` are as safetensors spells them."""
        if name not in self._headers:
            raise StartupError(f"the checkpoint lacks the tensor {name}; it is incomplete, or not config.json's")
        self._check_type(name, types)
        if (stored := self.shape(name)) != shape:
            raise StartupError(f"the tensor {name} has shape {list(stored)}, but config.json implies {list(shape)}")

    def packing(self, name: str) -> None:
        """Nothing is quantized."""

    def read(self, name: str) -> Tensor:
        file = self._headers[name][0]
        if not self._open or self._open[0] != file:
            self._open, self._bytes_read = (file, safe_open(file, "pt")), 0
        tensor: Tensor = self._open[1].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MAPPED_BYTES:
            self._open = None
        return tensor

    def digest(self, name: str) -> bytes:
        return xxhash.xxh3_128_digest(self.read(name).flatten().view(torch.uint8).numpy().data)

    def _check_type(self, name: str, types: tuple[str, ...]) -> None:
        if (stored := self._headers[name][2]) not in types:
            raise StartupError(f"the tensor {name} is {stored}; Baton reads it as {', '.join(types)}")

    def _add(self, name: str, file: Path, header: Any) -> None:
        if name in self._headers:
            raise StartupError(f"both {self._headers[name][0]} and {file.name} hold {name}; move one of them away")
        self._headers[name] = (file, tuple(header.get_shape()), header.get_dtype())


def stamp_of(files: Iterable[Path]) -> bytes:
    """16 bytes, which change if one of the files does."""
    stats = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    return xxhash.xxh3_128_digest(repr(stats).encode())


def _is_lfs_pointer(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < 1024 and b"git-lfs" in file.read_bytes()
