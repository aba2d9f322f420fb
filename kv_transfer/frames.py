"""Cuts blocks into checksummed frames, and puts them together again. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import xxhash

from baton.v1.kv_transfer_pb2 import KvFrame, Range

FRAME_BYTES = 1 << 20  # a frame exceeds this only if one layer of one block does


class TransferError(Exception):
    """A transfer broke off. The whole blocks that arrived before are good."""


class BlockStore(Protocol):
    """A pool, whose bytes are in the order that KvFrame.payload describes."""

    @property
    def layers(self) -> int: ...

    @property
    def heads(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    def read(self, blocks: Sequence[int], layers: slice) -> bytes: ...

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes) -> None: ...


def cut_frames(store: BlockStore, fingerprint: str, first_block: int, blocks: Sequence[int]) -> Iterator[KvFrame]:
    """`blocks` are pool ids; the first of them is block `first_block` of its sequence."""
    blocks_each = max(1, FRAME_BYTES // store.block_bytes)
    layers_each = max(1, FRAME_BYTES * store.layers // store.block_bytes)
    for offset in range(0, len(blocks), blocks_each):
        group = blocks[offset : offset + blocks_each]
        for layer in range(0, store.layers, layers_each):
            layers = Range(start=layer, end=min(layer + layers_each, store.layers))
            payload = store.read(group, slice(layers.start, layers.end))
            yield KvFrame(
                fingerprint=fingerprint,
                blocks=Range(start=first_block + offset, end=first_block + offset + len(group)),
                layers=layers,
                heads=Range(start=0, end=store.heads),
                payload=payload,
                checksum=xxhash.xxh3_64_intdigest(payload),
            )


class Assembler:
    """Writes frames into reserved blocks. Nothing is written until it has passed every check."""

    def __init__(self, store: BlockStore, fingerprint: str, first_block: int, blocks: Sequence[int]) -> None:
        self.fingerprint = fingerprint
        self.first_block = first_block
        self.received = 0  # whole blocks
        self._store = store
        self._blocks = blocks
        self._next_layer = 0

    @property
    def complete(self) -> bool:
        return self.received == len(self._blocks)

    def accept(self, frame: KvFrame) -> None:
        store, payload = self._store, frame.payload
        blocks, layers = frame.blocks.end - frame.blocks.start, frame.layers.end - frame.layers.start
        if frame.fingerprint != self.fingerprint:
            raise TransferError("a frame is of another model")
        if (frame.blocks.start, frame.layers.start) != (self.first_block + self.received, self._next_layer):
            raise TransferError("a frame is out of order")
        if not (
            0 < blocks <= len(self._blocks) - self.received
            and 0 < layers <= store.layers - self._next_layer
            and (blocks == 1 or layers == store.layers)
            and (frame.heads.start, frame.heads.end) == (0, store.heads)
            and len(payload) == blocks * layers * store.block_bytes // store.layers
        ):
            raise TransferError("a frame has the wrong shape")
        if xxhash.xxh3_64_intdigest(payload) != frame.checksum:
            raise TransferError("a frame fails its checksum")

        targets = self._blocks[self.received : self.received + blocks]
        store.write(targets, slice(frame.layers.start, frame.layers.end), payload)
        self._next_layer = frame.layers.end % store.layers
        if not self._next_layer:
            self.received += blocks
