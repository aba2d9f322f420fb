"""Reads what services tell of themselves: their metrics, and their spans at an OTLP receiver."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.system.processes import wait_until


def metrics_url(process):
    return process.logged(r"metrics are at (\S+)/metrics")[1]


class Scrape:
    def __init__(self, *urls):
        self.pages = [httpx.get(f"{url}/metrics", trust_env=False, timeout=30).raise_for_status().text for url in urls]
        families = [family for page in self.pages for family in text_string_to_metric_families(page)]
        self.samples = [sample for family in families for sample in family.samples]

    def matching(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        samples = self.matching(name, **labels)
        assert samples, f"there is no {name} with {labels}"
        return sum(sample.value for sample in samples)


@dataclass
class Received:
    service: str
    name: str
    trace_id: str
    id: str
    parent: str
    attributes: dict
    failed: bool


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


class Receiver(contextlib.AbstractContextManager):
    """Of OTLP, over both gRPC and HTTP. With `tls`, gRPC has a second port."""

    def __init__(self, tls=None):
        self.spans, self.raw = [], b""
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        if tls:
            credentials = grpc.ssl_server_credentials([(tls.keyfile.read_bytes(), tls.certfile.read_bytes())])
            self.tls_address = f"127.0.0.1:{self._grpc.add_secure_port('127.0.0.1:0', credentials)}"
        self._grpc.start()
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, _context):
        self.raw += request.SerializeToString()
        for batch in request.resource_spans:
            service = next(a.value.string_value for a in batch.resource.attributes if a.key == "service.name")
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                attributes = {attribute.key: _plain(attribute.value) for attribute in span.attributes}
                self.spans.append(Received(service, span.name, *ids, attributes, span.status.code == 2))
        return trace_service_pb2.ExportTraceServiceResponse()

    def of(self, request_id, count):
        def found():
            spans = [span for span in self.spans if span.attributes["baton.request_id"] == request_id]
            return len(spans) >= count and spans

        return wait_until(found, f"{count} spans of {request_id}", 60)


def outline(spans, parent=""):
    """The tree below a span, as nested lists."""
    children = [span for span in spans if span.parent == parent]
    return sorted([f"{span.service}: {span.name}", *outline(spans, span.id)] for span in children)
