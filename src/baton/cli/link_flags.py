"""The flags that shape and secure connections."""

import json
import re
from argparse import ArgumentTypeError

from baton.cli import values
from baton.cli.flag import Flag, file_flag, keys_flag, number, seconds
from baton.rpc.config import LOCAL_ROUTER, PortConfig

_HOST_AND_PORT = re.compile(r"(?:[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?")


def _host_and_port(text: str) -> str:
    if not (match := _HOST_AND_PORT.fullmatch(text)) or not 0 < int(match[1] or 1) < 65536:
        raise ArgumentTypeError(f"{text!r} is neither HOST nor HOST:PORT; an IPv6 address goes in brackets")
    return text


def _words(text: str) -> list[str]:
    """vLLM's JSON list, or words between commas."""
    try:
        words = json.loads(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not all(isinstance(word, str) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of strings")
    return list(words)


def _origins(text: str) -> list[str]:
    origins = _words(text)
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
            raise ArgumentTypeError(f"{origin!r} is neither * nor an origin such as https://example.com, with no path")
    return origins


_PUBLIC = [
    file_flag("ssl-certfile", "serve TLS with this certificate chain; it is read again when it changes"),
    file_flag("ssl-keyfile", "the private key of --ssl-certfile"),
    file_flag("ssl-ca-certs", "the authorities of clients' certificates"),
    number(
        "ssl-cert-reqs",
        "a client's certificate is 0 not asked for, 1 optional, 2 required",
        PortConfig.ssl_cert_reqs,
        0,
        2,
    ),
    Flag("enable-ssl-refresh", "accepted as in vLLM; it is always on", False),
    seconds(
        "heartbeat-interval",
        "send a heartbeat on a stream that has been silent so long; 0 sends none",
        PortConfig.heartbeat_interval,
    ),
    seconds("drain-delay", "how long new requests are still taken after SIGTERM has failed readiness", 0),
]
_AGE = seconds(
    "max-connection-age",
    "ask a gRPC client to reconnect after so long, while its streams go on; 0 is never",
    PortConfig.max_connection_age,
)
_CORS = [
    Flag(
        "allowed-origins",
        "web pages that may call the REST API, as a JSON list or between commas; * is any",
        [],
        type=_origins,
        action="extend",
        metavar="ORIGINS",
    ),
    Flag("allowed-methods", "the methods that they may use", ["*"], type=_words, action="extend", metavar="METHODS"),
    Flag("allowed-headers", "the headers that they may send", ["*"], type=_words, action="extend", metavar="HEADERS"),
]
_SECRET = [
    Flag(
        "cluster-secret",
        "what workers ask of their callers; set it as BATON_CLUSTER_SECRET, which other users of this host cannot see",
        metavar="SECRET,...",
    ),
    file_flag("cluster-secret-file", "cluster secrets, one on each line: the first is sent, and any is accepted"),
]
_CLUSTER = [
    *_SECRET,
    file_flag("cluster-certfile", "mutual TLS among routers and workers, with this certificate chain"),
    file_flag("cluster-keyfile", "the private key of --cluster-certfile"),
    file_flag("cluster-ca-certs", "the authorities of the others' certificates"),
]
_TO_ROUTER = [
    Flag("router-tls", "call the router over TLS; the other --router-* flags imply it", False),
    file_flag("router-ca-certs", "the authorities of the router's certificate (default: the public ones)"),
    file_flag("router-certfile", "a certificate chain to show to the router"),
    file_flag("router-keyfile", "the private key of --router-certfile"),
]

ROUTER_ADDRESS = Flag(
    "router",
    "a router's gRPC address, or several to fail over between",
    LOCAL_ROUTER,
    type=values.address_list,
    metavar="HOST:PORT,...",
)
SERVE = [*_PUBLIC, _AGE, *_CORS, *_SECRET]
ROUTER = [*_PUBLIC, _AGE, *_CLUSTER]
GATEWAY = [*_PUBLIC, *_CORS, *_TO_ROUTER]
WORKER = [
    *_CLUSTER,
    Flag(
        "advertised-address",
        "where other workers dial this one (default: where the router does)",
        type=_host_and_port,
        metavar="HOST[:PORT]",
    ),
    Flag(
        "authority",
        "the name that they call it by, for a mesh or TLS (default: the name that the router was given)",
        type=_host_and_port,
        metavar="NAME",
    ),
]
# A list, as the server's flag is, so that one file or variable serves both.
CLIENT = [ROUTER_ADDRESS, keys_flag("api-key", "the key to show to the router; of several, the first"), *_TO_ROUTER]
