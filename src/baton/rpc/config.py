"""How a worker deals with its peers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerConfig:
    """Fields are named for their flags. Times are in seconds."""

    kv_transport: str = "grpc"
    peer_timeout: float = 5
    step_timeout: float | None = None  # None suits the device
    drain_timeout: float = 25
