"""What a process logs, and its libraries. A record is one line, whatever its message holds."""

import json
import logging
import os
from datetime import UTC, datetime

_IDS = ("request_id", "trace_id")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record) + "".join(f" {name}={value}" for name, value in _ids(record).items())
        return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _Json(logging.Formatter):
    """A record's `facts` become keys of their own."""

    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._command,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | _ids(record) | getattr(record, "facts", {}))


def start_logging(command: str, log_format: str = "text") -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler, text = logging.StreamHandler(), _Text(f"%(asctime)s {command:7} %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json(command) if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("baton").setLevel(logging.INFO)


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: value for name in _IDS if (value := getattr(record, name, ""))}
