"""One service's part in a request's trace. Until `export_spans` is called it only passes the caller's ids on."""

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

# By the header that shows each to be in use. The last that a caller sends is believed.
_FORMATS = {"x-b3-traceid": B3MultiFormat(), "b3": B3SingleFormat(), "traceparent": TraceContextTextMapPropagator()}


class Span:
    """`onward` are the caller's headers, for the calls that this part makes."""

    # Not OpenTelemetry's global one, which FastAPI would use too, for spans that have the paths which clients chose.
    tracer: ClassVar[trace.Tracer | None] = None

    def __init__(self, name: str, caller: Headers, kind: trace.SpanKind = trace.SpanKind.SERVER) -> None:
        parent = Context()
        for header, spelling in _FORMATS.items():
            if header in caller.trace:
                parent = spelling.extract(caller.trace, parent)
        self._span: trace.Span = trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())
        self.outgoing_headers = caller
        if self.tracer:
            self._span = self.tracer.start_span(name, parent, kind, {"baton.request_id": caller.request_id})
            self.outgoing_headers = replace(caller, trace=_naming(self._span, caller))

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.end(error.kind if isinstance(error, RequestError) else "")

    @property
    def ids(self) -> dict[str, str]:
        """For a log record's `extra`."""
        trace_id = self._span.get_span_context().trace_id
        return {"request_id": self.outgoing_headers.request_id, "trace_id": trace.format_trace_id(trace_id) if trace_id else ""}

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
        """`error` names a kind of failure. A message could quote the prompt."""
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _naming(span: trace.Span, caller: Headers) -> dict[str, str]:
    """The headers that make a span the parent: W3C's, and B3's if the caller uses them."""
    headers: dict[str, str] = {}
    for header, spelling in _FORMATS.items():
        if header in caller.trace or header == "traceparent":
            spelling.inject(headers, trace.set_span_in_context(span))
    return headers
