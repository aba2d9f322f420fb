"""Parses the command line, runs a command, and turns expected failures into one line."""

import argparse
import importlib.util
import logging
import os
import sys
from typing import NoReturn

from baton.cli.flags import build_parser
from baton.cli.supervision import Parent
from baton.core.errors import StartupError

# For each command, the extra that it needs, and modules that only an install with that extra has.
_WORKER = ("worker", ["grpc_health", "transformers", "torch", "psutil", "xxhash"])
_NEEDS = {
    "serve": ("all", [*_WORKER[1], "fastapi", "uvicorn"]),
    "prefill": _WORKER,
    "decode": _WORKER,
    "router": ("router", ["grpc_health", "transformers", "jinja2", "xxhash"]),
    "gateway": ("gateway", ["grpc_health", "fastapi", "uvicorn"]),
}


def main() -> NoReturn:
    args = build_parser().parse_args()
    args.parent = Parent.attach(args.supervised) if getattr(args, "supervised", None) else None
    _quieten_libraries(args.command)
    status = 0
    try:
        _run(args)
    except StartupError as error:
        status = 1
        if args.parent:
            args.parent.report(error=str(error))
        else:
            print(f"baton {args.command}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        status = 130
    sys.stdout.flush()
    os._exit(status)  # without waiting for a step or a download that a thread may be in the middle of


def _run(args: argparse.Namespace) -> None:
    extra, modules = _NEEDS[args.command]
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise StartupError(f"{missing[0]} is not installed; add Baton's [{extra}] extra: pip install '.[{extra}]'")
    from baton.cli import services

    services.run(args)


def _quieten_libraries(command: str) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.basicConfig(format=f"%(asctime)s {command:7} %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(logging.INFO)
