"""Settings that concern more than one service. Imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

HEARTBEATS_PER_TIMEOUT = 5  # that a caller asks of a worker, within its --peer-timeout
LOCAL_ROUTER = "127.0.0.1:50051"
TIMER_SLACK_S = 0.002  # timers may fire this early
OPEN_WARNING = "WARNING: NO AUTHENTICATION. Anyone who reaches --host %s can %s"


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Fields are named for their flags."""

    cluster_secret: str | None = field(default=None, repr=False)
    cluster_secret_file: Path | None = None
    cluster_certfile: Path | None = None
    cluster_keyfile: Path | None = None
    cluster_ca_certs: Path | None = None


@dataclass(frozen=True)
class PortConfig:
    """Of the ports that clients call. Fields are named for their flags. Times are in seconds."""

    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_ca_certs: Path | None = None
    ssl_cert_reqs: int = 0
    heartbeat_interval: float = 10
    max_connection_age: float = 300
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    disable_fastapi_docs: bool = False


@dataclass(frozen=True)
class WorkerConfig(ClusterConfig):
    """Fields are named for their flags. Times are in seconds."""

    kv_transport: str = "grpc"
    peer_timeout: float = 5
    step_timeout: float | None = None  # None suits the device
    drain_timeout: float = 25
