"""Spans reach a real OTLP receiver by every form of its address, or the log or an error says why not."""

import os

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc import exporter

from baton.core.errors import StartupError
from baton.rpc.headers import Headers
from baton.telemetry import export
from baton.telemetry.export import export_spans
from baton.telemetry.spans import Span
from tests.certificates import Authority
from tests.system.processes import wait_until
from tests.system.telemetry import Receiver

HTTP = {"TRACES_PROTOCOL": "http/protobuf"}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    """Sets OTEL_EXPORTER_OTLP_* variables."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setattr(Span, "tracer", None)
    # The SDK drops a message that it has logged lately, which here would be another test's.
    monkeypatch.setattr(exporter.logger, "filters", [])

    def put(settings, **places):
        for name, value in settings.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value.format(**places))

    return put


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def receiver(authority):
    with Receiver(authority.issue("receiver")) as receiver:
        yield receiver


@pytest.fixture
def places(receiver, authority):
    plain = receiver.grpc_url.removeprefix("http://")
    port = plain.split(":")[1]
    return {"plain": plain, "port": port, "tls": receiver.tls_address, "http": receiver.http_url, "ca": authority.file}


def send(request_id="r"):
    Span("work", Headers(request_id=request_id)).end()


def export_warnings(caplog):
    return [message for message in caplog.messages if "traces are not reaching" in message]


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("{plain}", {}),
        ("localhost:{port}", {}),
        ("grpc://{plain}", {}),
        ("dns:///{plain}", {}),
        ("http://{plain}", {}),
        ("grpc://{plain}", {"TRACES_INSECURE": "true", "TRACES_ENDPOINT": "{tls}"}),
        ("https://{tls}", {"CERTIFICATE": "{ca}"}),
        ("{tls}", {"TRACES_CERTIFICATE": "{ca}"}),
        ("{http}/v1/traces", HTTP),
        ("", {"TRACES_ENDPOINT": "grpc://{plain}"}),
        ("", {"ENDPOINT": "http://{plain}"}),
        ("", {"ENDPOINT": "{plain}", "INSECURE": "true"}),
        ("", {"ENDPOINT": "{tls}", "CERTIFICATE": "{ca}"}),
        ("", {"ENDPOINT": "{http}", **HTTP}),
    ],
)
def test_each_form_of_the_endpoint_exports(receiver, places, variables, request, flag, settings):
    variables(settings, **places)
    with export_spans("router", flag.format(**places)):
        send(request.node.name)
        (span,) = receiver.of(request.node.name, 1)
    assert (span.service, span.name) == ("baton-router", "work")


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("https://{plain}", {}),
        ("{plain}", {"INSECURE": "false"}),
        ("", {"ENDPOINT": "{plain}"}),
        ("{tls}", {}),
        ("{http}", {}),
        ("http://{plain}/v1/traces", HTTP),
    ],
)
def test_a_receiver_that_speaks_something_else_is_logged(receiver, places, variables, caplog, flag, settings):
    variables(settings | {"TIMEOUT": "0.5"}, **places)
    with export_spans("router", flag.format(**places)):
        send("astray")
        wait_until(lambda: export_warnings(caplog), "a warning", 60)
    assert b"astray" not in receiver.raw


class Refusing(Receiver):
    calls = 0

    def Export(self, _request, context):
        self.calls += 1
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "no key")


@pytest.mark.parametrize(("interval_s", "lines"), [(3600, 1), (0, 4)])
def test_failures_are_logged_once_in_an_interval(monkeypatch, caplog, interval_s, lines):
    monkeypatch.setattr(export, "WARNING_INTERVAL_S", interval_s)
    monkeypatch.setattr(export, "_FLUSH_S", 60)
    with Refusing() as receiver, export_spans("router", receiver.grpc_url):
        for calls in range(1, 5):
            send()
            wait_until(lambda calls=calls: receiver.calls == calls, "an export")
    assert len(export_warnings(caplog)) == lines and "UNAUTHENTICATED" in export_warnings(caplog)[0]
    assert not [record for record in caplog.records if record.name.startswith("opentelemetry")]


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("localhost", {}),
        ("4317", {}),
        (":4317", {}),
        ("localhost:port", {}),
        ("localhost:70000", {}),
        ("localhost:4317/v1/traces", {}),
        ("localhost:4317 ", {}),
        ("grpc://", {}),
        ("grpc://localhost", {}),
        ("udp://localhost:4317", {}),
        ("http://[::1", {}),
        ("https://me:hunter2@localhost:4317", {}),
        ("localhost:4318", HTTP),
        ("grpc://localhost:4317", HTTP),
        ("", {"TRACES_ENDPOINT": "localhost"}),
    ],
)
def test_an_endpoint_that_cannot_be_understood_stops_the_start(variables, flag, settings):
    variables(settings)
    source = "--otlp-traces-endpoint" if flag else "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    with pytest.raises(StartupError, match=f"{source} is .*; give ") as refusal, export_spans("router", flag):
        pass
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("name", "value"), [("OTEL_TRACES_EXPORTER", "none"), ("OTEL_SDK_DISABLED", "true")])
def test_a_variable_that_overrules_the_flag_is_named(receiver, monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    with export_spans("router", receiver.grpc_url):
        assert Span.tracer is None
    assert caplog.messages == [f"--otlp-traces-endpoint has no effect, because of {name}={value}"]
