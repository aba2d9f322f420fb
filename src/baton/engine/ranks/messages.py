"""Encodes the messages between ranks. Nothing authenticates them, so decoding builds only an allowed set of types."""

import io
import pickle
from array import array
from typing import Any

import torch
from torch import Tensor

from baton.core.adapters import AdapterRef
from baton.core.layout import Box, Rank
from baton.core.step import Step
from baton.engine.sizing import Sizes
from baton.models.adapter_weights import AdapterWeights, Delta

# An array is pickled as a call to a private function of its module, which this finds.
_ARRAYS = array, array("i").__reduce_ex__(pickle.HIGHEST_PROTOCOL)[0]
_ALLOWED: tuple[Any, ...] = (*_ARRAYS, range, AdapterRef, AdapterWeights, Box, Delta, Rank, Sizes, Step)
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode(value: object) -> bytes:
    stream = io.BytesIO()
    _Writer(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def decode(message: bytes) -> Any:
    return _Reader(io.BytesIO(message)).load()


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own form of a tensor is a pickle within the pickle, which would be read unchecked."""
        if not isinstance(value, Tensor):
            return NotImplemented
        content = bytearray(value.flatten().contiguous().view(torch.uint8).numpy().data)
        return _tensor, (content, str(value.dtype), tuple(value.shape))


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for kind in (*_ALLOWED, _tensor):
            if (kind.__module__, kind.__name__) == (module, name):
                return kind
        raise pickle.UnpicklingError(f"a rank may not send a {f'{module}.{name}'[:100]!r}")


def _tensor(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Tensor:
    if not content:
        return torch.empty(0, dtype=_DTYPES[dtype]).reshape(shape)
    return torch.frombuffer(content, dtype=_DTYPES[dtype]).reshape(shape)
