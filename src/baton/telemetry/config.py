"""What a service tells of itself. Imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TelemetryConfig:
    """Fields are named for their flags."""

    metrics_port: int | None = None
    otlp_traces_endpoint: str | None = None
    log_format: str = "text"
    log_stats_interval: float = 10
    disable_log_stats: bool = False
    enable_log_requests: bool = False
    max_log_len: int = 4000
