"""The pool of KV blocks: their reference counts, and the prefix cache.

Completely written blocks are in the prefix cache, in use or not. Only those that no sequence holds can be evicted.
"""

import bisect
import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], salt: str, adapter: str = "") -> None:
    """Appends the hashes of the whole blocks that `hashes` lacks.

    The hashes are chained, so each covers its own tokens, all earlier ones, the salt and the adapter's digest.
    """
    for start in range(len(hashes) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        content = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
        # The chain starts with a different hash function, so that no salt can pose as a block.
        parent = hashes[-1] if hashes else hashlib.blake2s(f"{len(adapter)} {adapter}{salt}".encode()).digest()
        hashes.append(hashlib.sha256(parent + content).digest())


def key_of(block_hash: bytes) -> int:
    """Shortens a hash to the key that routers use. Keys only guide placement, so a collision costs just a miss."""
    return int.from_bytes(block_hash[:8])


def prompt_block_keys(tokens: Sequence[int], salt: str, adapter: str = "") -> Sequence[int]:
    """Returns the keys of the blocks that a cache could supply, which are the whole ones before the last token."""
    hashes: list[bytes] = []
    extend_hashes(hashes, tokens[:-1], salt, adapter)
    return array("Q", map(key_of, hashes))


class BlockPool:
    """A block is held by sequences, or evictable (cached, but held by none), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.held: Counter[str] = Counter()  # blocks by tenant. A shared block counts once
        self._references = [0] * size
        self._tenants = [""] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory already touched is used again first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[int, bool] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def take_changes(self) -> dict[int, bool]:
        """Returns the keys that have entered or left the cache since the last call, and whether each is there now."""
        changes, self._changes = self._changes, {}
        return changes

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def held_prefix_blocks(self, hashes: Iterable[bytes]) -> int:
        """Counts the blocks of the longest cached prefix that some sequence holds."""
        return sum(block not in self._evictable for block in self.match(hashes))

    def unshared_blocks(self, blocks: Sequence[int]) -> int:
        """Counts the blocks of a table that no other sequence holds. Shared blocks are a prefix, so it can bisect."""
        shared = bisect.bisect_left(blocks, True, key=lambda block: self._references[block] == 1)
        return len(blocks) - shared

    def acquire(self, cached: Sequence[int], fresh: int, tenant: str) -> list[int] | None:
        """Holds the `cached` blocks and `fresh` new ones, and returns them all. If they do not fit, it holds none."""
        newly_held = fresh + sum(block in self._evictable for block in cached)
        if newly_held > self.free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = list(cached)
        for _ in range(fresh):
            blocks.append(self._blank.pop() if self._blank else self._evict())
        for block in blocks:
            if not self._references[block]:
                self._tenants[block] = tenant
            self._references[block] += 1
        self.held[tenant] += newly_held
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Puts a completely written block in the prefix cache."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes[key_of(block_hash)] = True

    def release(self, blocks: Sequence[int]) -> None:
        # The last block becomes evictable first, because a block is useless without those before it.
        for block in reversed(blocks):
            assert self._references[block] > 0
            self._references[block] -= 1
            if self._references[block]:
                continue
            self.held[self._tenants[block]] -= 1
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._changes[key_of(block_hash)] = False
        return block
