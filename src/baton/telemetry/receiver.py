"""Works out where traces go and how, from --otlp-traces-endpoint and OpenTelemetry's variables."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from baton.core.errors import StartupError

_FLAG = "--otlp-traces-endpoint"
_TRANSPORTS = {"grpc": "grpc", "http/protobuf": "http"}
_SCHEMES = {"grpc": ("", "grpc", "http", "https"), "http": ("http", "https")}
_FORMS = {
    "grpc": "HOST:PORT, grpc://HOST:PORT, http://HOST:PORT or, for TLS, https://HOST:PORT",
    "http": "an http:// or https:// URL, since the protocol is http/protobuf",
}
_GRPC_RESOLVERS = ("unix:", "dns:///")  # gRPC's own ways to name a target


@dataclass(frozen=True)
class Receiver:
    transport: str  # "grpc" or "http"
    options: dict[str, str | bool]  # the exporter's arguments; it reads the rest from the variables


def find_receiver(flag: str | None) -> Receiver | None:
    """Returns None if neither the flag nor a variable asks for traces."""
    source, endpoint = (_FLAG, flag) if flag else _variable("ENDPOINT")
    if not endpoint and os.environ.get("OTEL_TRACES_EXPORTER") != "otlp":
        return None
    variable, protocol = _variable("PROTOCOL")
    transport = _TRANSPORTS.get(protocol or "grpc")
    if not transport:
        raise StartupError(f"{variable} is {protocol!r}; give {' or '.join(_TRANSPORTS)}")
    if endpoint and not _is_usable(endpoint, transport):
        shown = endpoint if "@" not in endpoint else f"...@{endpoint.rpartition('@')[2]}"  # without a password
        raise StartupError(f"{source} is {shown!r}, where traces cannot be sent; give {_FORMS[transport]}")
    options: dict[str, str | bool] = {"endpoint": flag} if flag else {}
    # As in vLLM, the flag means plain text unless it says https. In a variable, HOST:PORT means TLS by the standard.
    plain_by_default = flag or endpoint.startswith("grpc://")
    if transport == "grpc" and plain_by_default and not _variables_configure_tls():
        options["insecure"] = urlsplit(endpoint).scheme != "https"
    return Receiver(transport, options)


def _is_usable(endpoint: str, transport: str) -> bool:
    if transport == "grpc" and endpoint.startswith(_GRPC_RESOLVERS):
        return True
    if not endpoint.isprintable() or " " in endpoint:
        return False
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        port = url.port
    except ValueError:
        return False
    if url.scheme not in _SCHEMES[transport] or not url.hostname or port == 0:
        return False
    if transport == "grpc" and "@" in url.netloc:
        return False
    if not url.scheme:  # gRPC is given all of it as an address
        return port is not None and url.netloc == endpoint
    return port is not None or url.scheme != "grpc"


def _variables_configure_tls() -> bool:
    return any(_variable(name)[1] for name in ("INSECURE", "CERTIFICATE", "CLIENT_CERTIFICATE"))


def _variable(name: str) -> tuple[str, str]:
    """Returns the name and value of the variable for traces, or else of the general one."""
    for variable in (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"):
        value = os.environ.get(variable)
        if value:
            return variable, value
    return "", ""
