"""Refuses weights that are NaN or infinite, or that would become so in the type that is to hold them."""

import torch
from torch import Tensor

from baton.core.errors import StartupError


def check_finite(tensor: Tensor, dtype: torch.dtype, name: str, model: str) -> None:
    """One pass finds the extremes, which are NaN if any number is. If they fit `dtype`, so does the tensor."""
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        raise StartupError(
            f"the tensor {name} of {model} holds a NaN or an infinity, so its file is damaged or its training has "
            "diverged; get another copy of the model"
        )
    if not extremes.to(dtype).isfinite().all():
        largest = extremes.abs().max().item()
        type_name = str(dtype).removeprefix("torch.")
        wider = "bfloat16" if dtype == torch.float16 else "float32"
        raise StartupError(
            f"the tensor {name} of {model} holds a number of size {largest:.6g}, which overflows {type_name}; "
            f"use --dtype {wider}"
        )
