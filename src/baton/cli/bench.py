"""`baton bench`: measures a running server, a run for each load, and reports."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import math
import os
import resource
import signal
import ssl
import sys
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from baton.bench.load import workloads
from baton.bench.load.generator import LoadGenerator, RequestResult
from baton.bench.load.openai_target import OpenAiTarget
from baton.bench.load.report import as_html
from baton.bench.load.runs import Results, Run, RunSettings, read_runs, sum_up
from baton.bench.load.table import as_text
from baton.bench.load.targets import Failure, GrpcTarget, RequestOptions, Target, printable
from baton.bench.load.workloads import PlannedRequest, WorkloadShape
from baton.bench.traces import read_trace
from baton.cli.bench_flags import ANSWER_TOKENS, MADE_UP, MOST_AT_ONCE, PROMPT_TOKENS, REQUESTS
from baton.cli.connections import own_key, router_certificates
from baton.cli.flag import UsageError
from baton.cli.settings import config_from
from baton.core.errors import StartupError
from baton.launch.lifetime import first_of
from baton.rpc.api import RemoteApi, key_headers


def bench(args: argparse.Namespace) -> int:
    """The exit status is 1 if a run had no answer at all, and 130 after a signal."""
    _check_outputs(args)
    runs: list[Run] = []
    if args.plot:
        runs, status = _read_earlier(args.plot), 0
        _save(args, runs)
    else:
        with contextlib.suppress(ValueError):  # a socket for each request in flight
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        stopped = asyncio.run(_until_signal(_sweep(args, *_workload(args), runs)))
        status = 130 if stopped else int(not all(run.answered for run in runs))
    if runs:
        print(as_text(runs))
    return status


async def _until_signal(work: Coroutine[None, None, None]) -> bool:
    sweep, stopped = asyncio.create_task(work), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await first_of(sweep, stopped.wait())
    sweep.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await sweep
    return stopped.is_set()


async def _sweep(args: argparse.Namespace, orders: Sequence[PlannedRequest], workload: str, runs: list[Run]) -> None:
    rates = args.rate or [workloads.mean_rate(orders) if args.trace else math.inf]
    async with contextlib.aclosing(_target(args)) as target:
        model = await _warm_up(args, target)
        print(printable(f"{model} at {target.address}, {len(orders)} requests: {workload}"), file=sys.stderr)
        for concurrency, rate in itertools.product(args.concurrency or [None], rates):
            setting = RunSettings(
                label=args.label or target.address,
                target=target.address,
                model=model,
                workload=workload,
                began=datetime.now().astimezone().isoformat(" ", "seconds"),
                requests=len(orders),
                rate=rate if rate < math.inf else None,
                concurrency=concurrency,
                first_token_limit_ms=args.first_token_limit_ms,
                inter_token_limit_ms=args.inter_token_limit_ms,
                gap_limit_ms=args.gap_limit_ms,
                price_per_hour=args.price_per_hour,
            )
            await _measure(args, target, setting, workloads.paced(orders, rate), runs)


async def _measure(
    args: argparse.Namespace, target: Target, setting: RunSettings, orders: Sequence[PlannedRequest], runs: list[Run]
) -> None:
    failures = itertools.count(1)

    def progress(answer: RequestResult) -> None:
        if answer.failure:
            bar.set_postfix_str(f"{next(failures)} failed: {answer.failure.kind}", refresh=False)
        bar.update()

    generator = LoadGenerator(target, args.timeout, progress)
    gc.collect()
    gc.freeze()  # or a full collection would hold up every stream's clock
    try:
        with tqdm(desc=setting.load, total=len(orders), unit="request", disable=None) as bar:
            await generator.offer(orders, setting.concurrency or MOST_AT_ONCE, open_loop=bool(setting.rate))
    finally:
        if any(answer.end_s is not None for answer in generator.results):
            runs.append(sum_up(setting, generator))
            _save(args, runs)


def _workload(args: argparse.Namespace) -> tuple[list[PlannedRequest], str]:
    given = {name: value for flag in MADE_UP if (value := getattr(args, name := flag.name.replace("-", "_")))}
    if not args.trace:
        for flag, needed in (("length_scale", "trace"), ("prefixes", "prefix_tokens")):
            if getattr(args, flag) and not getattr(args, needed):
                raise UsageError(f"--{flag} needs --{needed}".replace("_", "-"))
        shape = replace(
            WorkloadShape((PROMPT_TOKENS, PROMPT_TOKENS), (ANSWER_TOKENS, ANSWER_TOKENS), seed=args.seed), **given
        )
        return workloads.synthetic(shape, args.requests or REQUESTS), str(shape)
    if given:
        raise UsageError(f"--{min(given)} is for made-up requests, and a --trace has its own".replace("_", "-"))
    try:
        orders = workloads.replayed(read_trace(args.trace, args.requests), args.length_scale or 1)
    except ValueError as error:
        raise StartupError(str(error)) from error
    if orders[1:] and not orders[-1].at_s and min(args.rate, default=math.inf) < math.inf:
        raise StartupError(f"these {len(orders)} requests of {args.trace} have one time, so no --rate can space them")
    return orders, args.trace.name + (f", with lengths scaled by {args.length_scale:g}" if args.length_scale else "")


def _target(args: argparse.Namespace) -> Target:
    """A --url may be anybody's, so it never gets the router's key, which may have come from a variable or a file."""
    asking, certificates = config_from(RequestOptions, args), router_certificates(args)
    if not args.url:
        api = RemoteApi(args.router, tls=certificates).with_headers(key_headers(own_key(args)))
        return GrpcTarget(args.router, api, asking)
    tls = None
    if certificates:
        tls = ssl.create_default_context(cafile=certificates.tls.ca_certs)
        if certificates.tls.certfile:
            tls.load_cert_chain(certificates.tls.certfile, certificates.tls.keyfile)
    return OpenAiTarget(args.url, asking, args.url_key or "", tls)


async def _warm_up(args: argparse.Namespace, target: Target) -> str:
    """Returns the model's name. A wrong address, key or field shows here, before it can fail a whole run."""
    try:
        async with asyncio.timeout(args.timeout):
            model = await target.find_model()
        for _ in range(args.warm_up):
            await (generator := LoadGenerator(target, args.timeout)).offer([PlannedRequest(0, [(0, 32)], 8)], 1)
            if failure := generator.results[0].failure:
                raise failure
    except TimeoutError:
        raise StartupError(f"{target.address} did not answer within {args.timeout:g} s") from None
    except Failure as failure:
        raise StartupError(f"cannot use {target.address}: {failure}{_way_out(args, failure)}") from failure
    return model


def _way_out(args: argparse.Namespace, failure: Failure) -> str:
    if failure.kind.startswith(("HTTP 401", "HTTP 403")) and not args.url_key:
        return "; give its key as --url-key or BATON_URL_KEY, since --api-key goes to a --router only"
    if failure.kind in ("missing_api_key", "invalid_api_key"):
        return "; give a key as --api-key or BATON_API_KEY"
    return "; start a server, or check its address and the TLS flags" if failure.kind == "unreachable" else ""


def _read_earlier(files: Sequence[Path]) -> list[Run]:
    """A label that several files use is told apart by their names."""
    contents = {file: read_runs(file) for file in files}
    labels = [label for runs in contents.values() for label in {run.setting.label for run in runs}]
    stems_differ = len({file.stem for file in contents}) == len(contents)
    for file, runs in contents.items():
        name = printable(file.stem if stems_differ else str(file))
        for setting in (run.setting for run in runs if labels.count(run.setting.label) > 1):
            setting.label = name if setting.label == setting.target else f"{setting.label} ({name})"
    return list(itertools.chain(*contents.values()))


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the time is spent."""
    taken = {file.resolve() for file in (*args.plot, args.trace) if file}
    for flag, file in (("--json-file", args.json_file), ("--html-file", args.html_file)):
        if not file:
            continue
        if file.resolve() in taken:
            raise UsageError(f"{flag} would overwrite {file}, which this command also uses")
        if file.is_dir() or not file.parent.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise StartupError(f"{flag} {file} cannot be written; name a file in a folder that you may write to")
        taken.add(file.resolve())


def _save(args: argparse.Namespace, runs: list[Run]) -> None:
    try:
        if args.json_file:
            args.json_file.write_text(Results(baton_bench=1, runs=runs).model_dump_json(indent=1) + "\n", "utf-8")
        if args.html_file:
            args.html_file.write_text(as_html(runs), "utf-8")
    except OSError as error:
        print(as_text(runs))
        raise StartupError(f"{error.filename or 'the results'} cannot be written: {error.strerror}") from error
