"""Writes a router's log lines: one for each request, and a summary of each interval."""

import json
import logging
import time
from collections import Counter

from google.protobuf.json_format import MessageToDict

from baton.router.fleet.fleet import Fleet
from baton.router.monitoring.call_record import CallRecord
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

_MAX_LOGGED_BYTES = 1 << 16  # A larger request would take the event loop too long to format.


def log_request(call: CallRecord, request: pb.GenerateRequest, max_characters: int) -> None:
    log.info("request: %s", _format_request(request)[:max_characters], extra=call.span.ids)


def _format_request(request: pb.GenerateRequest) -> str:
    if request.ByteSize() > _MAX_LOGGED_BYTES:
        return f"{request.ByteSize()} bytes"
    fields = MessageToDict(request, preserving_proto_field_name=True)
    for name in ("cache_salt", "resume"):  # The salt is a secret, and `resume` holds an answer, which is never logged.
        fields.pop(name, None)
    return json.dumps(fields, ensure_ascii=False)


def log_outcome(call: CallRecord) -> None:
    facts = {
        "model": call.model,
        "tenant": call.tenant,
        "code": call.code,
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.completion_tokens,
        "seconds": round(time.monotonic() - call.began, 4),
    }
    extra = {**call.span.ids, "facts": facts}
    routes = call.last_response.routes
    if not routes:
        outcome = call.reason or call.code
        log.info("%s: %d prompt tokens, %d generated", outcome, call.prompt_tokens, call.completion_tokens, extra=extra)
        return
    usage = call.last_response.usage
    decode = ", ".join(sorted({route.decode_worker for route in routes}))
    prefill = ", ".join(sorted({route.prefill_worker for route in routes} - {""}))
    blocks = sum(route.transferred_blocks for route in routes)
    failovers = sum(route.failovers for route in routes)
    log.info(
        "%d prompt tokens (%d cached%s), %d generated on decode %s%s",
        usage.prompt_tokens,
        usage.cached_tokens,
        f", {blocks} blocks from prefill {prefill}" if prefill else "",
        usage.completion_tokens,
        decode,
        f", after {failovers} failovers" if failovers else "",
        extra=extra,
    )


def log_summary(recent: Counter[str], seconds: float, fleet: Fleet) -> None:
    workers = [link.worker for link in fleet.links.values() if link.worker and link.role == "decode"]
    held_blocks = sum(worker.load.held_blocks for worker in workers)
    all_blocks = sum(worker.capacity.blocks for worker in workers)
    facts = {
        "answered": recent["answered"],
        "cancelled": recent["cancelled"],
        "failed": recent["failed"],
        "prompt_tokens_per_s": round(recent["prompt_tokens"] / seconds, 1),
        "completion_tokens_per_s": round(recent["completion_tokens"] / seconds, 1),
        "running": sum(worker.load.running for worker in workers),
        "waiting": sum(worker.load.waiting for worker in workers),
        "kv_percent": round(100 * held_blocks / max(1, all_blocks), 1),
    }
    log.info(
        "in %g s: %d answered, %d cancelled, %d failed; %g prompt and %g generated tokens/s;"
        " %d running, %d waiting, KV cache %g%% in use",
        seconds,
        *facts.values(),
        extra={"facts": facts},
    )
