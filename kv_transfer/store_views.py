"""Some layers and heads of a pool, as a store of their own."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from baton.core.layout import Box
from baton.kv_transfer.frames import BlockStore

# A payload is only read, so it is not copied just to make it writable.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def view_of(store: BlockStore, box: Box) -> BlockStore:
    """The box must lie within the store's."""
    if box == store.box:
        return store
    return _Layers(store, box) if box.heads == store.box.heads else _Heads(store, box)


class _Layers:
    def __init__(self, whole: BlockStore, box: Box) -> None:
        self.box, self.device = box, whole.device
        self.layers, self.heads = len(box.layers), len(box.heads)
        self._whole = whole
        self._head_bytes = whole.block_bytes // (whole.layers * 2 * whole.heads)  # of its keys, or of its values
        self.block_bytes = self.layers * 2 * self.heads * self._head_bytes

    def read(self, blocks: Sequence[int], layers: slice) -> bytes:
        return self._whole.read(blocks, self._in_whole(layers))

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes | memoryview) -> None:
        self._whole.write(blocks, self._in_whole(layers), payload)

    def gather(self, blocks: Sequence[int], layers: slice, out: Tensor) -> None:
        self._whole.gather(blocks, self._in_whole(layers), out)

    def scatter(self, blocks: Sequence[int], layers: slice, payload: Tensor) -> None:
        self._whole.scatter(blocks, self._in_whole(layers), payload)

    def _in_whole(self, layers: slice) -> slice:
        span, first = self.box.layers[layers], self._whole.box.layers.start
        return slice(span.start - first, span.stop - first)


class _Heads(_Layers):
    """Kernels move all of a pool's heads at once. So a write puts the other heads back as they were.

    That is safe because one thread does all the writing of a hand-off's blocks, and no step touches them.
    """

    def read(self, blocks: Sequence[int], layers: slice) -> bytes:
        size = len(blocks) * len(self.box.layers[layers]) * self.block_bytes // self.layers
        self.gather(blocks, layers, out := torch.empty(size, dtype=torch.uint8))
        return out.numpy().tobytes()

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes | memoryview) -> None:
        self.scatter(blocks, layers, torch.frombuffer(payload, dtype=torch.uint8))

    def gather(self, blocks: Sequence[int], layers: slice, out: Tensor) -> None:
        for _, _, ours, outside in self._batches(blocks, layers, out):
            with _beside_steps(self.device):
                outside.copy_(ours)

    def scatter(self, blocks: Sequence[int], layers: slice, payload: Tensor) -> None:
        for batch, every_head, ours, outside in self._batches(blocks, layers, payload):
            with _beside_steps(self.device):
                ours.copy_(outside)
            self._whole.scatter(batch, self._in_whole(layers), every_head)

    def _batches(
        self, blocks: Sequence[int], layers: slice, payload: Tensor
    ) -> Iterator[tuple[Sequence[int], Tensor, Tensor, Tensor]]:
        """A few blocks, a copy of them with every head, our heads in that, and their place in the payload.

        The copy is about as large as the payload, however few of the heads are ours.
        """
        whole, first = self._whole, self.box.heads.start - self._whole.box.heads.start
        payload = payload.view(
            len(blocks), -1, self.heads, self._head_bytes
        )  # [block, layer and key or value, head, :]
        each = max(1, len(blocks) * self.heads // whole.heads)
        with _beside_steps(self.device):
            room = torch.empty(
                each, payload.shape[1], whole.heads, self._head_bytes, dtype=torch.uint8, device=self.device
            )
        for at in range(0, len(blocks), each):
            batch = blocks[at : at + each]
            copy = room[: len(batch)]
            whole.gather(batch, self._in_whole(layers), copy.view(-1))
            yield batch, copy.view(-1), copy[:, :, first : first + self.heads], payload[at : at + each]


@contextlib.contextmanager
def _beside_steps(device: torch.device) -> Iterator[None]:
    """What is done inside does not wait for a step, and has finished at the end."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(stream := _stream(device)):
        yield
    stream.synchronize()


@functools.cache
def _stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device, priority=-1)
