"""Cuts blocks into checksummed frames, and puts them together again. No I/O."""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from baton.core.layout import Box
from baton.v1.kv_transfer_pb2 import KvFrame, Range

FRAME_BYTES = 5 << 18  # a frame exceeds this only if one layer of one block does


class TransferError(Exception):
    """A transfer broke off. The whole blocks that arrived before are good."""


class BlockStore(Protocol):
    """A pool or a part of one, whose bytes are in the order that KvFrame.payload describes.

    Its methods count layers from its own first. Frames count them, and heads, as the model does.
    """

    @property
    def box(self) -> Box: ...

    @property
    def layers(self) -> int: ...

    @property
    def heads(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def read(self, blocks: Sequence[int], layers: slice) -> bytes: ...

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes | memoryview) -> None: ...

    def gather(self, blocks: Sequence[int], layers: slice, out: Tensor) -> None:
        """`read`, into bytes on the pool's device."""

    def scatter(self, blocks: Sequence[int], layers: slice, payload: Tensor) -> None:
        """`write`, from bytes on the pool's device."""


def plan_frames(
    store: BlockStore, fingerprint: str, first_block: int, blocks: Sequence[int], most_bytes: int
) -> Iterator[tuple[KvFrame, Sequence[int]]]:
    """Headers, each with its blocks. `blocks` are pool ids; the first is block `first_block` of its sequence."""
    blocks_each = max(1, most_bytes // store.block_bytes)
    layers_each = max(1, most_bytes * store.layers // store.block_bytes)
    layers, heads = store.box.layers, store.box.heads
    for offset in range(0, len(blocks), blocks_each):
        group = blocks[offset : offset + blocks_each]
        for layer in layers[::layers_each]:
            header = KvFrame(
                fingerprint=fingerprint,
                blocks=Range(start=first_block + offset, end=first_block + offset + len(group)),
                layers=Range(start=layer, end=min(layer + layers_each, layers.stop)),
                heads=Range(start=heads.start, end=heads.stop),
            )
            yield header, group


def fill_frame(store: BlockStore, frame: KvFrame, blocks: Sequence[int]) -> None:
    """Give a header its payload. In place, since protobuf copies a message that is put into another."""
    frame.payload = payload = store.read(blocks, layers_of(store, frame))
    frame.checksum = checksum(frame, payload)


def layers_of(store: BlockStore, frame: KvFrame) -> slice:
    first = store.box.layers.start
    return slice(frame.layers.start - first, frame.layers.end - first)


def payload_bytes(store: BlockStore, frame: KvFrame) -> int:
    blocks, layers = frame.blocks.end - frame.blocks.start, frame.layers.end - frame.layers.start
    return blocks * layers * store.block_bytes // store.layers


def checksum(frame: KvFrame, content: bytes | memoryview) -> int:
    """It covers the header too, or good bytes could pass for those of other blocks or another model."""
    bounds = (bound for span in (frame.blocks, frame.layers, frame.heads) for bound in (span.start, span.end))
    header = struct.pack("<6I", *bounds) + frame.fingerprint.encode()
    return xxhash.xxh3_64_intdigest(content, seed=xxhash.xxh3_64_intdigest(header))


def tokens_checksum(tokens: Sequence[int]) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(tokens)}I", *tokens))


class Assembler:
    """Writes frames into reserved blocks. Nothing is written until it has passed every check.

    A parcel is written at once too, but its blocks count as received only when the sender has confirmed it.
    """

    def __init__(self, store: BlockStore, fingerprint: str, first_block: int, blocks: Sequence[int]) -> None:
        self.fingerprint = fingerprint
        self.box = store.box
        self.first_block = first_block
        self.received = 0  # whole blocks
        self._store = store
        self._blocks = blocks
        self._written = 0  # whole blocks, confirmed or not
        self._next_layer = self.box.layers.start
        self._unconfirmed: deque[int] = deque()  # for each such parcel, what `received` becomes with it
        self._confirmed = 0

    @property
    def complete(self) -> bool:
        return self.received == len(self._blocks)

    def accept(self, frame: KvFrame, detached_payload: memoryview | None = None) -> None:
        payload = detached_payload or frame.payload
        if self._unconfirmed:
            raise TransferError("a frame is out of order")
        self.check(frame, len(payload))
        self._store.write(self._advance(frame, payload), layers_of(self._store, frame), payload)
        self.received = self._written

    def accept_parcel(self, frame: KvFrame, payload: Tensor, sums: bytes) -> None:
        self.check(frame, len(payload))
        self._store.scatter(self._advance(frame, sums), layers_of(self._store, frame), payload)
        self._unconfirmed.append(self._written)

    def confirm(self, parcels: int) -> None:
        """The sender held this many of the call's parcels until they had been read."""
        if parcels > self._confirmed + len(self._unconfirmed):
            raise TransferError("a parcel is confirmed that was never read")
        while self._confirmed < parcels:
            self.received = self._unconfirmed.popleft()
            self._confirmed += 1

    def rewind(self) -> None:
        """Expect a new call, which begins after the blocks received."""
        self._written, self._next_layer, self._confirmed = self.received, self.box.layers.start, 0
        self._unconfirmed.clear()

    def check(self, frame: KvFrame, size: int) -> None:
        """Refuse a frame unless its header is the next one, and suits a payload of `size` bytes."""
        store = self._store
        blocks, layers = frame.blocks.end - frame.blocks.start, frame.layers.end - frame.layers.start
        if frame.fingerprint != self.fingerprint:
            raise TransferError("a frame is of another model")
        if (frame.blocks.start, frame.layers.start) != (self.first_block + self._written, self._next_layer):
            raise TransferError("a frame is out of order")
        if not (
            0 < blocks <= len(self._blocks) - self._written
            and 0 < layers <= self.box.layers.stop - self._next_layer
            and (blocks == 1 or layers == store.layers)
            and (frame.heads.start, frame.heads.end) == (self.box.heads.start, self.box.heads.stop)
            and size == payload_bytes(store, frame)
        ):
            raise TransferError("a frame has the wrong shape")

    def _advance(self, frame: KvFrame, content: bytes | memoryview) -> Sequence[int]:
        """Move past a frame if its checksum is right, and return the blocks that it belongs in."""
        if checksum(frame, content) != frame.checksum:
            raise TransferError("a frame fails its checksum")
        targets = self._blocks[self._written : frame.blocks.end - self.first_block]
        self._next_layer = frame.layers.end
        if self._next_layer == self.box.layers.stop:
            self._next_layer = self.box.layers.start
            self._written += len(targets)
        return targets
