"""Settings that concern more than one service. Imports nothing heavy."""

from dataclasses import dataclass

HEARTBEATS_PER_TIMEOUT = 5  # that a caller asks of a worker, within its --peer-timeout
LOCAL_ROUTER = "127.0.0.1:50051"


@dataclass(frozen=True)
class WorkerConfig:
    """Fields are named for their flags. Times are in seconds."""

    kv_transport: str = "grpc"
    peer_timeout: float = 5
    step_timeout: float | None = None  # None suits the device
    drain_timeout: float = 25
