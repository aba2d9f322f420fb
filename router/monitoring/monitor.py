"""Records each call of the public API in the metrics, its trace and the log."""

import asyncio
import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict

from baton.core.errors import RequestError
from baton.router.fleet.fleet import Fleet
from baton.router.monitoring.call_record import CallRecord
from baton.router.monitoring.metrics import FINISH_REASONS, RouterMetrics
from baton.rpc.enums import ROUTE_REASONS
from baton.rpc.headers import Headers
from baton.telemetry.config import TelemetryConfig
from baton.telemetry.spans import Attributes
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

_MAX_LOGGED_BYTES = 1 << 16  # A larger request would take the event loop too long to format.


class Monitor:
    def __init__(self, fleet: Fleet, model: str, config: TelemetryConfig) -> None:
        self._fleet = fleet
        self._config = config
        self._generating: set[CallRecord] = set()
        self._recent: Counter[str] = Counter()  # since the last summary
        self.metrics = RouterMetrics(fleet, model, self._generating)

    @contextlib.contextmanager
    def watching(self, method: str, headers: Headers) -> Iterator[CallRecord]:
        call = CallRecord(method, headers)
        try:
            yield call
            call.code = "OK"
        except RequestError as error:
            call.code, call.reason = error.code.name, error.reason
            raise
        except (asyncio.CancelledError, GeneratorExit):
            call.code = "OK" if call.last.routes else "CANCELLED"  # A client may leave after the last response.
            raise
        finally:
            call.code = call.code or "INTERNAL"
            self._end(call)

    def record_request(self, call: CallRecord, request: pb.GenerateRequest) -> None:
        self._generating.add(call)
        call.resumed = bool(request.resume.choices)
        if call.span.recording:
            attributes = _request_attributes(request)
            call.span.set_attributes(attributes)
            call.span.update_name(str(attributes["gen_ai.operation.name"]))
        if self._config.enable_log_requests:
            log.info("request: %s", _format_request(request)[: self._config.max_log_len], extra=call.span.ids)

    def record_response(self, call: CallRecord, response: pb.GenerateResponse) -> None:
        now = time.monotonic()
        if response.choices and not call.first_token_at:
            call.first_token_at = now
            self._recent["prompt_tokens"] += call.prompt_tokens
            self.metrics.record_first_token(call)
        for choice in response.choices:
            tokens = len(choice.token_ids)
            finish = FINISH_REASONS.get(choice.finish_reason)
            before, last_at = call.choices.get(choice.index, (0, 0))
            call.choices[choice.index] = (before + tokens, now)
            call.completion_tokens += tokens
            self._recent["completion_tokens"] += tokens
            self.metrics.record_piece(tokens, now - last_at if before else None, finish)
            if finish:
                call.finish_reasons.append(finish)
        if response.routes:
            call.last = response

    async def summarise(self) -> None:
        """Logs one line for each interval in which the router had any work, until it is cancelled."""
        if self._config.disable_log_stats:
            await asyncio.Future()
        seconds = self._config.log_stats_interval
        while True:
            await asyncio.sleep(seconds)
            recent, self._recent = self._recent, Counter()
            if recent or self._generating:
                _log_summary(recent, seconds, self._fleet)

    def _end(self, call: CallRecord) -> None:
        self.metrics.record_end(call)
        if call.span.recording:
            call.span.set_attributes(_outcome_attributes(call))
        call.span.end("" if call.code in ("OK", "CANCELLED") else call.reason or call.code)
        if call in self._generating:
            self._generating.remove(call)
            outcome = {"OK": "answered", "CANCELLED": "cancelled"}.get(call.code, "failed")
            self._recent[outcome] += 1
        if call.model:  # A request that was never admitted is only counted, since a flood of them would fill the log.
            _log_request(call)


def _request_attributes(request: pb.GenerateRequest) -> Attributes:
    operation = "chat" if request.HasField("chat") else "text_completion"
    attributes: dict[str, Any] = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "baton"}
    settings = {field.name: value for field, value in request.sampling.ListFields()}
    settings["choice.count"] = request.n or 1
    for name in ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "choice.count"):
        if name in settings:
            attributes[f"gen_ai.request.{name}"] = settings[name]
    return attributes


def _outcome_attributes(call: CallRecord) -> Attributes:
    common = {"rpc.method": call.method, "rpc.response.status_code": call.code, "baton.tenant": call.tenant}
    if not call.model:
        return common
    routes = call.last.routes
    latency = {"gen_ai.latency.time_to_first_token": call.first_token_at - call.began} if call.first_token_at else {}
    return {
        **common,
        "gen_ai.request.model": call.model,
        "gen_ai.request.max_tokens": call.max_tokens,
        "gen_ai.response.model": call.model,
        "gen_ai.response.id": call.headers.request_id,
        "gen_ai.response.finish_reasons": call.finish_reasons,
        "gen_ai.usage.input_tokens": call.prompt_tokens,
        "gen_ai.usage.output_tokens": call.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": call.last.usage.cached_tokens,
        **latency,
        "baton.placements": sorted({ROUTE_REASONS[route.reason] for route in routes if route.reason}),
        "baton.failovers": sum(route.failovers for route in routes),
    }


def _format_request(request: pb.GenerateRequest) -> str:
    if request.ByteSize() > _MAX_LOGGED_BYTES:
        return f"{request.ByteSize()} bytes"
    fields = MessageToDict(request, preserving_proto_field_name=True)
    for name in ("cache_salt", "resume"):  # The salt is a secret, and `resume` holds an answer, which is never logged.
        fields.pop(name, None)
    return json.dumps(fields, ensure_ascii=False)


def _log_request(call: CallRecord) -> None:
    facts = {
        "model": call.model,
        "tenant": call.tenant,
        "code": call.code,
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.completion_tokens,
        "seconds": round(time.monotonic() - call.began, 4),
    }
    extra = {**call.span.ids, "facts": facts}
    routes = call.last.routes
    if not routes:
        outcome = call.reason or call.code
        log.info("%s: %d prompt tokens, %d generated", outcome, call.prompt_tokens, call.completion_tokens, extra=extra)
        return
    usage = call.last.usage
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


def _log_summary(recent: Counter[str], seconds: float, fleet: Fleet) -> None:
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
