"""An adapter's two files. They are read rather than mapped, since they may be overwritten at any moment."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from baton.core.errors import StartupError, first_line
from baton.models.folder import ModelFolder, open_folder

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_MAX_CONFIG_BYTES = 1 << 20
_MAX_HEADER_BYTES = 16 << 20
# For each float type: the integer type of its size, and its exponent's bits, which are all set in an infinity or a NaN.
_FLOATS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


class AdapterFolder:
    def __init__(self, source: str, revision: str, within: Path | None) -> None:
        if not source or not source.isprintable():
            raise StartupError("its path is empty, or has control characters")
        self._within = within and Path(os.path.realpath(within))
        if self._within:
            self._folder = ModelFolder(source, self._confined(self._within / source))
            if not self._folder.path.is_dir():
                raise StartupError(f"it is not a folder in {within}")
        else:
            try:
                self._folder = open_folder(source, revision or None, [CONFIG])
            except RuntimeError as error:  # pathlib raises it for ~name, if there is no such user
                raise StartupError(first_line(error)) from error
        self.source = source if self._folder.on_hub else str(self._folder.path.absolute())
        self.revision = self._folder.path.name if self._folder.on_hub else ""

    def read_config(self) -> dict[str, Any]:
        with self._open(CONFIG, "give the folder that PEFT's save_pretrained wrote") as stream:
            text = stream.read(_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES:
            raise StartupError(f"{CONFIG} is larger than the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
        return _json_object(text, CONFIG)

    def open_tensors(self) -> BinaryIO:
        return self._open(TENSORS, f"Baton never unpickles, so if it has {_PICKLE}, save it again with PEFT")

    def _open(self, name: str, if_absent: str) -> BinaryIO:
        path = self._confined(self._folder.path / name)
        if not self._folder.fetch(name):
            raise StartupError(f"it has no {name}; {if_absent}")
        if not path.is_file():  # a pipe would block for ever
            raise StartupError(f"its {name} is not a plain file")
        return path.open("rb")

    def _confined(self, path: Path) -> Path:
        if not self._within:
            return path
        resolved = Path(os.path.realpath(path))
        if not resolved.is_relative_to(self._within):
            raise StartupError(f"it and its files must lie within {self._within}, also after following links")
        return resolved


@dataclass(frozen=True)
class TensorEntry:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    start: int  # a byte offset in the file
    end: int


class TensorFile:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        file_bytes = os.fstat(stream.fileno()).st_size
        start = stream.read(8)
        header_bytes = int.from_bytes(start, "little")
        if start == b"version ":
            raise StartupError(f"{TENSORS} is a Git LFS pointer; run `git lfs pull`")
        if 8 + header_bytes > file_bytes:
            raise _damaged("its header does not fit in it")
        if header_bytes > _MAX_HEADER_BYTES:
            raise StartupError(f"the header of {TENSORS} is larger than the limit of {_MAX_HEADER_BYTES >> 20} MiB")
        header = _json_object(stream.read(header_bytes), f"the header of {TENSORS}")
        header.pop("__metadata__", None)
        self.entries = [_entry(name, fields, data_start=8 + header_bytes) for name, fields in header.items()]
        end = 8 + header_bytes
        for entry in sorted(self.entries, key=lambda entry: (entry.start, entry.end)):
            if not end == entry.start <= entry.end <= file_bytes:
                raise _damaged(f"{entry.name} is not where its header says")
            end = entry.end

    def read(self, entry: TensorEntry) -> bytearray:
        if entry.dtype not in _FLOATS:
            raise StartupError(f"the tensor {entry.name} is {entry.dtype}; Baton reads {', '.join(_FLOATS)}")
        integer, exponent = _FLOATS[entry.dtype]
        size = math.prod(entry.shape) * np.dtype(integer).itemsize
        self._stream.seek(entry.start)
        if entry.end - entry.start != size or len(content := bytearray(self._stream.read(size))) != size:
            raise _damaged(f"{entry.name} has not the size of its shape")
        if (np.frombuffer(content, integer) & exponent == exponent).any():
            raise StartupError(f"the tensor {entry.name} holds a NaN or an infinity; its training has diverged")
        return content


def _entry(name: str, fields: object, data_start: int) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(last)]}:
            if all(type(size) is int for size in shape):
                return TensorEntry(name, dtype, tuple(shape), data_start + first, data_start + last)
    raise _damaged(f"its header does not describe {name}")


def _json_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{what} is not JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{what} does not hold a JSON object")
    return content


def _damaged(cause: str) -> StartupError:
    return StartupError(f"{TENSORS} is damaged or cut short ({cause}); save or download it again")
