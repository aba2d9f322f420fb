"""The core's values as the messages of worker.proto, and back."""

import uuid
from dataclasses import asdict, fields

from baton.core.errors import invalid
from baton.core.identity import ModelIdentity
from baton.core.request import MAX_TOP_LOGPROBS, Finish, Load, PrefillSource, Request, Sampling, Token
from baton.v1 import inference_pb2, worker_pb2

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}


def encode_identity(identity: ModelIdentity) -> worker_pb2.WorkerInfo:
    """Draws a boot id, so a worker calls this once."""
    return worker_pb2.WorkerInfo(boot_id=uuid.uuid4().hex, **asdict(identity))


def decode_identity(info: worker_pb2.WorkerInfo) -> ModelIdentity:
    return ModelIdentity(**{field.name: getattr(info, field.name) for field in fields(ModelIdentity)})


def encode_load(load: Load) -> worker_pb2.WorkerLoad:
    return worker_pb2.WorkerLoad(**vars(load))


def encode_request(request: Request) -> worker_pb2.StartSequence:
    return worker_pb2.StartSequence(
        id=request.id,
        tokens=request.tokens,
        max_tokens=request.max_tokens,
        sampling=inference_pb2.Sampling(**vars(request.sampling)),
        choice=request.choice,
        stop_tokens=request.stop_tokens,
        logprobs=request.top_logprobs,
        prefill_address=request.source.address if request.source else "",
        min_transfer_blocks=request.source.min_blocks if request.source else 0,
    )


def decode_request(start: worker_pb2.StartSequence, request_id: int, identity: ModelIdentity) -> Request:
    """Checks again what the router has checked: a worker's memory must not depend on its caller's care."""
    identity.check_fits(start.tokens, start.max_tokens)
    if not start.max_tokens or start.logprobs > MAX_TOP_LOGPROBS or start.choice >= 2**31:
        raise invalid("max_tokens, logprobs or choice", "is out of range")
    return Request(
        id=request_id,
        tokens=list(start.tokens),
        max_tokens=start.max_tokens,
        sampling=Sampling(**{field.name: getattr(start.sampling, field.name) for field in fields(Sampling)}),
        choice=start.choice,
        stop_tokens=frozenset(start.stop_tokens),
        top_logprobs=start.logprobs if start.HasField("logprobs") else None,
        source=PrefillSource(start.prefill_address, start.min_transfer_blocks) if start.prefill_address else None,
    )


def encode_token(token: Token, sequence_id: int) -> worker_pb2.SequenceToken:
    message = worker_pb2.SequenceToken(
        id=sequence_id, position=token.position, token=token.token, finish_reason=_FINISH_REASONS[token.finish]
    )
    for token_id, logprob in token.logprobs:
        message.logprob_tokens.append(token_id)
        message.logprobs.append(logprob)
    if token.provenance:
        message.provenance.CopyFrom(worker_pb2.Provenance(**vars(token.provenance)))
    return message
