"""Memory for small weights, of which a model with experts has thousands."""

import torch
from torch import Tensor

# torch puts tensors up to this size into segments of 20 MiB. Those of 3 and 6 MiB would leave a tenth of each empty.
_SMALL_BYTES = 10 << 20
_SLAB_BYTES = 256 << 20
_ALIGNMENT = 256


class Slabs:
    """Carves small tensors out of large allocations."""

    def __init__(self, device: torch.device) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8, device=device)
        self._reserved = 0

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size >= _SMALL_BYTES:
            return self._spare.new_empty(rows, columns, dtype=dtype)
        if size > len(self._spare):  # slabs grow, so that a small model takes little
            self._spare = self._spare.new_empty(max(size, min(self._reserved // 8, _SLAB_BYTES)))
            self._reserved += len(self._spare)
        taken = self._spare[:size]
        self._spare = self._spare[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        return taken.view(dtype).view(rows, columns)
