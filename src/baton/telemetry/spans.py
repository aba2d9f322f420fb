"""A service's span in a request's trace. Unless `export_spans` is active, it only passes the caller's ids on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.b3 import B3MultiFormat, B3SingleFormat
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.core.errors import RequestError
from baton.rpc.headers import Headers

Attributes = Mapping[str, str | int | float | bool | list[str]]

# Each propagator is listed under the header that shows its use. If a caller sends several, the last one here wins.
_PROPAGATORS = {"x-b3-traceid": B3MultiFormat(), "b3": B3SingleFormat(), "traceparent": TraceContextTextMapPropagator()}


class Span:
    """`outgoing_headers` are the caller's headers with this span as the parent, for the calls made within it."""

    # This is not OpenTelemetry's global tracer, because FastAPI would use that to export the paths that clients send.
    tracer: ClassVar[trace.Tracer | None] = None

    def __init__(self, name: str, caller: Headers, kind: trace.SpanKind = trace.SpanKind.SERVER) -> None:
        parent = Context()
        for header, propagator in _PROPAGATORS.items():
            if header in caller.trace:
                parent = propagator.extract(caller.trace, parent)
        self._span: trace.Span = trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())
        self.outgoing_headers = caller
        if self.tracer:
            self._span = self.tracer.start_span(name, parent, kind, {"baton.request_id": caller.request_id})
            self.outgoing_headers = replace(caller, trace=_inject(self._span, caller))

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.end(error.kind if isinstance(error, RequestError) else "")

    @property
    def ids(self) -> dict[str, str]:
        """The request and trace ids, in the form of a log record's `extra`."""
        trace_id = self._span.get_span_context().trace_id
        return {
            "request_id": self.outgoing_headers.request_id,
            "trace_id": trace.format_trace_id(trace_id) if trace_id else "",
        }

    @property
    def recording(self) -> bool:
        return self._span.is_recording()

    def update_name(self, name: str) -> None:
        self._span.update_name(name)

    def set_attributes(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    def add_event(self, event: str) -> None:
        self._span.add_event(event)

    def end(self, error: str = "") -> None:
        """`error` is a kind of failure, and never a message, which could quote the prompt."""
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _inject(span: trace.Span, caller: Headers) -> dict[str, str]:
    """Returns the headers that make a span the parent: W3C's, and B3's if the caller uses them."""
    headers: dict[str, str] = {}
    for header, propagator in _PROPAGATORS.items():
        if header in caller.trace or header == "traceparent":
            propagator.inject(headers, trace.set_span_in_context(span))
    return headers
