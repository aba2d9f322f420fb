"""Sets up a process's logging. A record takes one line, whatever its message holds."""

import json
import logging
import os
from datetime import UTC, datetime

_ID_ATTRIBUTES = ("request_id", "trace_id")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record) + "".join(f" {name}={value}" for name, value in _ids(record).items())
        if line.isprintable():
            return line
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


class _JsonFormatter(logging.Formatter):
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
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_JsonFormatter(command))
    else:
        handler.setFormatter(_TextFormatter(f"%(asctime)s {command:7} %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("baton").setLevel(logging.INFO)


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: getattr(record, name) for name in _ID_ATTRIBUTES if getattr(record, name, "")}
