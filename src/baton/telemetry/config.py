"""The settings of a service's metrics, traces and logs."""

from dataclasses import dataclass

from baton.flags.declare import flag, switch
from baton.flags.values import PORT, one_of, seconds, text, whole_number


@dataclass(frozen=True)
class TelemetryConfig:
    HEADING = "Telemetry"

    metrics_port: int | None = flag(
        None, "also serve /metrics, /health and /live here, in plain HTTP; 0 picks a free port", PORT
    )
    otlp_traces_endpoint: str | None = flag(
        None, "send traces to this HOST:PORT or URL; OTEL_* variables work too", text("URL")
    )
    log_format: str = flag("text", "json is an object on each line", one_of("text", "json"))
    log_stats_interval: float = flag(10, "how often a summary line is logged", seconds(0.1))
    disable_log_stats: bool = switch("log no summary lines")
    enable_log_requests: bool = switch("log each request, with its prompt")
    max_log_len: int = flag(4000, "most characters that are logged of a request", whole_number(0))
