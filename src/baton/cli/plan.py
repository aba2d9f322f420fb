"""`baton plan`."""

import argparse
import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace

from baton.bench.plan.hardware import GPUS, Hardware
from baton.bench.plan.machine import this_machine
from baton.bench.plan.planner import Flags, Planner
from baton.bench.plan.text import format_plan
from baton.bench.plan.workers import Traffic
from baton.cli.flag import UsageError
from baton.cli.flags import COMMANDS
from baton.cli.plan_flags import OTHER
from baton.cli.settings import config_from
from baton.engine.config import EngineConfig

_SERVE = COMMANDS["serve"].flags


def plan(args: argparse.Namespace) -> int:
    """The exit status is 0 if the model fits, and the load's limits can be kept."""
    if args.gpu:
        args.device = "auto"
    config = config_from(EngineConfig, args)
    hardware = _hardware(args, config)
    prefill = int(not hardware.is_gpu) if args.prefill_workers is None else args.prefill_workers
    limits_s = (args.first_token_limit_ms / 1000, args.gap_limit_ms / 1000)
    load = Traffic(args.rate, args.prompt_tokens, args.answer_tokens, args.prefix_tokens, *limits_s)
    made = Planner(config, hardware, load).plan(args.decode_workers, prefill)
    given = {name: value for name, value in vars(args).items() if name not in ("model", "hf_token")}
    command = None
    if made.works or (made.problem and made.options):
        command = f"baton serve {shlex.quote(args.model)} {_spell(given | made.flags)}".strip()
    if args.json:
        print(json.dumps({"estimate": True, **asdict(made), "command": command}, indent=2))
    else:
        print(format_plan(made, _spell, command))
    return int(not made.works)


def _hardware(args: argparse.Namespace, config: EngineConfig) -> Hardware:
    bandwidth, flops = args.bandwidth and args.bandwidth * 1e9, args.tflops and args.tflops * 1e12
    if args.gpu == OTHER:
        if not (args.memory and bandwidth and flops):
            raise UsageError(f"--gpu {OTHER} needs --memory, --bandwidth and --tflops")
        return Hardware("a GPU", args.memory, bandwidth, flops)
    known = GPUS[args.gpu] if args.gpu else this_machine(config, bandwidth, flops)
    memory = args.memory or known.memory_bytes
    return replace(known, memory_bytes=memory, bandwidth=bandwidth or known.bandwidth, flops=flops or known.flops)


def _spell(flags: Flags) -> str:
    """Those that `baton serve` has, and would not take by default."""

    def words() -> Iterator[str]:
        for field, value in flags.items():
            if (flag := _SERVE.get(field.replace("_", "-"))) and value not in (None, flag.default):
                yield f"--{flag.name}"
                if not flag.is_switch:
                    yield json.dumps(value) if isinstance(value, dict) else str(value)

    return shlex.join(words())
