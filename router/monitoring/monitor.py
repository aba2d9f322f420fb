"""Follows each call of the public API into the metrics, its trace and the log."""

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
from baton.router.monitoring.call import Call
from baton.router.monitoring.metrics import FINISHES, RouterMetrics
from baton.rpc.enums import ROUTE_REASONS
from baton.rpc.headers import Headers
from baton.telemetry.config import TelemetryConfig
from baton.telemetry.spans import Attributes
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

_MAX_LOGGED_BYTES = 1 << 16  # a larger one would take the event loop too long to write out


class Monitor:
    def __init__(self, fleet: Fleet, model: str, config: TelemetryConfig) -> None:
        self._fleet = fleet
        self._config = config
        self._generating: set[Call] = set()
        self._lately: Counter[str] = Counter()  # since the last summary
        self.metrics = RouterMetrics(fleet, model, self._generating)

    @contextlib.contextmanager
    def watching(self, method: str, headers: Headers) -> Iterator[Call]:
        call = Call(method, headers)
        try:
            yield call
            call.code = "OK"
        except RequestError as error:
            call.code, call.reason = error.code.name, error.reason
            raise
        except (asyncio.CancelledError, GeneratorExit):
            call.code = "OK" if call.last.routes else "CANCELLED"  # a client need not wait for the stream's end
            raise
        finally:
            call.code = call.code or "INTERNAL"
            self._end(call)

    def asked(self, call: Call, request: pb.GenerateRequest) -> None:
        self._generating.add(call)
        call.resumed = bool(request.resume.choices)
        if call.span.recording:
            call.span.set_attributes(attributes := _of_request(request))
            call.span.update_name(str(attributes["gen_ai.operation.name"]))
        if self._config.enable_log_requests:
            log.info("request: %s", _spell_out(request)[: self._config.max_log_len], extra=call.span.ids)

    def answered(self, call: Call, response: pb.GenerateResponse) -> None:
        now = time.monotonic()
        if response.choices and not call.first_token_at:
            call.first_token_at = now
            self._lately["prompt_tokens"] += call.prompt_tokens
            self.metrics.first_token(call)
        for choice in response.choices:
            tokens, finish = len(choice.token_ids), FINISHES.get(choice.finish_reason)
            before, last_at = call.choices.get(choice.index, (0, 0))
            call.choices[choice.index] = (before + tokens, now)
            call.completion_tokens += tokens
            self._lately["completion_tokens"] += tokens
            self.metrics.piece(tokens, now - last_at if before else None, finish)
            if finish:
                call.finishes.append(finish)
        if response.routes:
            call.last = response

    async def summarise(self) -> None:
        """A line at each interval in which there was anything to do."""
        if self._config.disable_log_stats:
            await asyncio.Future()
        while True:
            await asyncio.sleep(seconds := self._config.log_stats_interval)
            lately, self._lately = self._lately, Counter()
            if lately or self._generating:
                _log_summary(lately, seconds, self._fleet)

    def _end(self, call: Call) -> None:
        self.metrics.ended(call)
        if call.span.recording:
            call.span.set_attributes(_of_ending(call))
        call.span.end("" if call.code in ("OK", "CANCELLED") else call.reason or call.code)
        if call in self._generating:
            self._generating.remove(call)
            self._lately[{"OK": "answered", "CANCELLED": "cancelled"}.get(call.code, "failed")] += 1
        if call.model:  # what is refused at the door is only counted, since a flood of it would fill the log
            _log_request(call)


def _of_request(request: pb.GenerateRequest) -> Attributes:
    operation = "chat" if request.HasField("chat") else "text_completion"
    attributes: dict[str, Any] = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "baton"}
    settings = {field.name: value for field, value in request.sampling.ListFields()} | {"choice.count": request.n or 1}
    for name in ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "choice.count"):
        if name in settings:
            attributes[f"gen_ai.request.{name}"] = settings[name]
    return attributes


def _of_ending(call: Call) -> Attributes:
    common = {"rpc.method": call.method, "rpc.response.status_code": call.code, "baton.tenant": call.tenant}
    if not call.model:
        return common
    routes = call.last.routes
    return {
        **common,
        "gen_ai.request.model": call.model,
        "gen_ai.request.max_tokens": call.max_tokens,
        "gen_ai.response.model": call.model,
        "gen_ai.response.id": call.headers.request_id,
        "gen_ai.response.finish_reasons": call.finishes,
        "gen_ai.usage.input_tokens": call.prompt_tokens,
        "gen_ai.usage.output_tokens": call.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": call.last.usage.cached_tokens,
        **({"gen_ai.latency.time_to_first_token": call.first_token_at - call.began} if call.first_token_at else {}),
        "baton.placements": sorted({ROUTE_REASONS[route.reason] for route in routes if route.reason}),
        "baton.failovers": sum(route.failovers for route in routes),
    }


def _spell_out(request: pb.GenerateRequest) -> str:
    if request.ByteSize() > _MAX_LOGGED_BYTES:
        return f"{request.ByteSize()} bytes"
    fields = MessageToDict(request, preserving_proto_field_name=True)
    for name in ("cache_salt", "resume"):  # a secret, and an answer
        fields.pop(name, None)
    return json.dumps(fields, ensure_ascii=False)


def _log_request(call: Call) -> None:
    usage, routes = call.last.usage, call.last.routes
    figures = {"prompt_tokens": call.prompt_tokens, "completion_tokens": call.completion_tokens}
    facts = {"model": call.model, "tenant": call.tenant, "code": call.code, **figures}
    extra = {**call.span.ids, "facts": facts | {"seconds": round(time.monotonic() - call.began, 4)}}
    if not routes:
        log.info("%s: %d prompt tokens, %d generated", call.reason or call.code, *figures.values(), extra=extra)
        return
    prefill = ", ".join(sorted({route.prefill_worker for route in routes} - {""}))
    blocks = sum(route.transferred_blocks for route in routes)
    log.info(
        "%d prompt tokens (%d cached%s), %d generated on decode %s%s",
        *(usage.prompt_tokens, usage.cached_tokens),
        f", {blocks} blocks from prefill {prefill}" if prefill else "",
        *(usage.completion_tokens, ", ".join(sorted({route.decode_worker for route in routes}))),
        f", after {moves} failovers" if (moves := sum(route.failovers for route in routes)) else "",
        extra=extra,
    )


def _log_summary(lately: Counter[str], seconds: float, fleet: Fleet) -> None:
    workers = [link.worker for link in fleet.links.values() if link.worker and link.role == "decode"]
    facts = {
        **{outcome: lately[outcome] for outcome in ("answered", "cancelled", "failed")},
        **{f"{kind}_per_s": round(lately[kind] / seconds, 1) for kind in ("prompt_tokens", "completion_tokens")},
        "running": sum(worker.load.running for worker in workers),
        "waiting": sum(worker.load.waiting for worker in workers),
        "kv_percent": round(
            100 * sum(w.load.held_blocks for w in workers) / max(1, sum(w.capacity.blocks for w in workers)), 1
        ),
    }
    log.info(
        "in %g s: %d answered, %d cancelled, %d failed; %g prompt and %g generated tokens/s;"
        " %d running, %d waiting, KV cache %g%% in use",
        *(seconds, *facts.values()),
        extra={"facts": facts},
    )
