"""Works out which ranks hold which layers and heads of a block. No I/O."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable

from baton.core.layout import Box, Rank
from baton.kv_transfer.frames import TransferError
from baton.v1 import kv_transfer_pb2 as pb


def box_to_proto(box: Box) -> pb.Box:
    layers = pb.Range(start=box.layers.start, end=box.layers.stop)
    heads = pb.Range(start=box.heads.start, end=box.heads.stop)
    return pb.Box(layers=layers, heads=heads)


def box_from_proto(box: pb.Box) -> Box:
    return Box(range(box.layers.start, box.layers.end), range(box.heads.start, box.heads.end))


def overlap(one: Box, other: Box) -> Box | None:
    layers = _intersect(one.layers, other.layers)
    heads = _intersect(one.heads, other.heads)
    return Box(layers, heads) if layers and heads else None


def ranks_to_proto(ranks: Iterable[Rank]) -> list[pb.Rank]:
    """The leader must come first. Its host is left out, since the caller may know it by another name."""
    leader, *followers = ranks
    encoded = [pb.Rank(box=box_to_proto(leader.box))]
    for rank in followers:
        port = rank.address.rpartition(":")[2]
        address = f":{port}" if rank.beside_leader else rank.address
        encoded.append(pb.Rank(address=address, box=box_to_proto(rank.box)))
    return encoded


def choose_sources(wanted: Box, ranks: Iterable[pb.Rank], leader_address: str) -> dict[Box, str]:
    """Divides a box into parts, each with the address of a rank that has it. If several do, one is chosen at random."""
    holders: defaultdict[Box, list[str]] = defaultdict(list)
    for rank in ranks:
        part = overlap(wanted, box_from_proto(rank.box))
        if part:
            holders[part].append(_full_address(rank, leader_address))
    areas_add_up = sum(_area(part) for part in holders) == _area(wanted)
    if not areas_add_up or any(overlap(*pair) for pair in itertools.combinations(holders, 2)):
        raise TransferError("the layers and heads of the prefill worker's ranks do not add up to the model's")
    return {part: random.choice(addresses) for part, addresses in holders.items()}


def _full_address(rank: pb.Rank, leader_address: str) -> str:
    if rank.address.startswith(":"):
        leader_host = leader_address.rpartition(":")[0]
        return leader_host + rank.address
    return rank.address or leader_address


def _intersect(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _area(box: Box) -> int:
    return len(box.layers) * len(box.heads)
