"""The checks that every prefill rank makes of a TransferRequest."""

from collections.abc import Mapping

from baton.core.blocks import BLOCK_TOKENS
from baton.core.errors import Code, RequestError, invalid
from baton.core.identity import ModelIdentity
from baton.kv_transfer.frames import BlockStore
from baton.kv_transfer.layouts import box_from_proto, overlap
from baton.kv_transfer.store_views import view_of
from baton.rpc.wire import check_tenant_weight
from baton.v1.kv_transfer_pb2 import TransferRequest


def check_request(request: TransferRequest, identity: ModelIdentity, stores: Mapping[str, BlockStore]) -> None:
    """`stores` maps each fingerprint that this rank serves to its pool."""
    if request.fingerprint not in stores:
        raise RequestError(Code.FAILED_PRECONDITION, "this prefill worker has other weights or number formats")
    identity.check_fits(request.tokens, 0)
    check_tenant_weight(request.claim)
    if len(request.tokens) % BLOCK_TOKENS or request.first_block >= len(request.tokens) // BLOCK_TOKENS:
        raise invalid("tokens", f"must be whole blocks of {BLOCK_TOKENS}, and reach past first_block")


def has_box(request: TransferRequest, store: BlockStore) -> bool:
    if not request.HasField("box"):
        return True
    box = box_from_proto(request.box)
    return overlap(box, store.box) == box


def requested_view(request: TransferRequest, store: BlockStore) -> BlockStore:
    if not has_box(request, store):
        layers = store.box.layers
        heads = store.box.heads
        raise invalid("box", f"must be some of layers {layers[0]} to {layers[-1]} and heads {heads[0]} to {heads[-1]}")
    return view_of(store, box_from_proto(request.box)) if request.HasField("box") else store
