"""Reads the settings, runs a command, and turns expected failures into one line."""

import argparse
import importlib.util
import logging
import os
import sys
from typing import NoReturn

from baton.cli.flag import UsageError
from baton.cli.flags import COMMANDS
from baton.cli.settings import config_from, read_settings
from baton.core.errors import RequestError, StartupError
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_flags
from baton.engine.ranks.topology import topology_from_torchrun
from baton.launch.logs import start_logging

log = logging.getLogger(__name__)

# For each extra, modules that only an install with it has.
_EXTRAS = {
    "worker": ["grpc_health", "transformers", "torch", "psutil", "xxhash", "llguidance", "referencing"],
    "router": ["grpc_health", "transformers", "jinja2", "xxhash", "llguidance", "limits"],
    "gateway": ["grpc_health", "fastapi", "uvicorn", "tqdm"],
}
_EXTRAS["all"] = [module for modules in _EXTRAS.values() for module in modules]
_EXTRAS["bench"] = ["aiohttp", "jinja2", "pydantic", "tqdm"]
_EXTRAS["nixl"] = ["nixl"]
_NEEDS = {"serve": "all", "prefill": "worker", "decode": "worker", "router": "router", "gateway": "gateway"}


def main() -> NoReturn:
    command = sys.argv[1] if sys.argv[1:] and sys.argv[1] in COMMANDS else ""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    name, parent = f"baton {command}".strip(), None
    try:
        args = read_settings(sys.argv[1:], os.environ, (warnings := list[str]()).append)
        start_logging(command, getattr(args, "log_format", "text"))
        for warning in warnings:
            log.warning(warning)
        if getattr(args, "supervised", None):
            from baton.launch.supervision import Parent

            parent = Parent.attach(args.supervised)
        args.parent = parent
        status = _run(args)
    except UsageError as error:
        status = 2
        print(f"{name}: {error} (see --help)", file=sys.stderr)
    except (StartupError, RequestError) as error:
        status = 1
        parent.report(error=str(error)) if parent else print(f"{name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os._exit(141)
    sys.stdout.flush()
    os._exit(status)  # without waiting for a step or a download that a thread may be in the middle of


def _run(args: argparse.Namespace) -> int:
    if args.command == "chat":
        from baton.cli.chat import chat

        return chat(args)
    if args.command == "status":
        from baton.cli.status import status

        return status(args)
    if args.command == "key":
        from baton.cli.key import key

        return key(args)
    if args.command == "bench":
        _check_extra("bench")
        from baton.cli.bench import bench

        return bench(args)
    for flag, variable in (("hf_token", "HF_TOKEN"), ("download_dir", "HF_HUB_CACHE")):
        if value := getattr(args, flag, None):
            os.environ[variable] = value  # before the hub's library reads it, here and in the workers
    if args.command == "plan":
        _check_extra("worker")
        from baton.cli.plan import plan

        return plan(args)
    extra = _NEEDS.get(args.command) or ("all" if args.model else "gateway")
    _check_extra(extra)
    if extra in ("all", "worker"):
        check_flags(config_from(EngineConfig, args))
        if args.kv_transport == "nixl":
            _check_extra("nixl")
    if getattr(args, "model", None) and not args.parent:
        log.info("starting, with the model %s", args.model)  # before the imports, which take seconds
    if extra == "worker":
        place = None if args.parent else topology_from_torchrun(os.environ)
        if args.tensor_parallel_size * args.pipeline_parallel_size > 1 or (place and place.ranks > 1):
            from baton.launch.ranks import run_ranks

            run_ranks(args, place)
    from baton.launch import services

    return services.run(args)


def _check_extra(extra: str) -> None:
    if missing := [module for module in _EXTRAS[extra] if not importlib.util.find_spec(module)]:
        raise StartupError(f"{missing[0]} is not installed; add Baton's [{extra}] extra: pip install '.[{extra}]'")
