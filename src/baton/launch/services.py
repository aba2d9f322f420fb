"""Puts each service together and runs it until a signal comes.

Imports are inside the functions: an install has only the extras for its own service, and `baton serve` starts its
workers before it spends seconds on its own imports.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import uvloop

from baton.cli.connections import explaining_router, own_key, router_certificates
from baton.cli.settings import config_from
from baton.cli.welcome import welcome
from baton.engine.config import EngineConfig
from baton.engine.gpus import assign_workers, usable_gpus
from baton.engine.heap import mmap_large_allocations
from baton.launch.imports import import_transformers_without_torch
from baton.launch.lifetime import first_of, until_stopped
from baton.launch.monitoring import HUNG_S, Monitoring, monitor
from baton.launch.ports import public_certificates, warn_if_open, worker_server
from baton.router.config import AccessConfig, FleetConfig, RouterConfig
from baton.rpc.addresses import join_address
from baton.rpc.api import Api, RemoteApi, key_headers
from baton.rpc.config import PortConfig, WorkerConfig
from baton.rpc.keys import KeysConfig
from baton.rpc.server import Server, listen
from baton.telemetry.config import TelemetryConfig
from baton.telemetry.export import export_spans
from baton.telemetry.exposition import Exposition

if TYPE_CHECKING:
    from baton.router.caller import CallerApi
    from baton.router.fleet.fleet import Fleet
    from baton.router.text.model_text import ModelText

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # until until_stopped: starting up makes a million objects and hardly any garbage
    commands = {"serve": _serve, "batch": _batch, "router": _router, "gateway": _gateway}
    if args.command in commands:
        mmap_large_allocations()
    with export_spans(args.command, args.otlp_traces_endpoint):
        return uvloop.new_event_loop().run_until_complete(commands.get(args.command, _worker)(args)) or 0


async def _serve(args: argparse.Namespace) -> None:
    tls, listener = public_certificates(args), listen(args.host, args.port, "--port")
    server = Server(args.host, args.grpc_port, tls, args.max_connection_age)
    monitoring = monitor(args, server)
    async with contextlib.AsyncExitStack() as stack, _local_fleet(args, server, monitoring) as (api, vital):
        from baton.gateway.server import serving_http

        # It closes after the router has, so that requests in flight are told why they end.
        http = await stack.enter_async_context(
            serving_http(api, listener, monitoring, config_from(PortConfig, args), tls)
        )
        rest, delay_s = join_address(args.host, listener.getsockname()[1]), args.drain_delay
        print(welcome(args, api.router.text, rest, server.address, not api.access.is_open), flush=True)
        await until_stopped(
            *vital,
            drain=lambda: asyncio.gather(http.drain(delay_s), server.drain(delay_s)),
            drain_s=delay_s + args.drain_timeout,
        )


async def _batch(args: argparse.Namespace) -> int:
    from baton.cli.batch import Batch

    batch = Batch(args)
    logging.getLogger("baton.router").setLevel(logging.WARNING)
    async with contextlib.AsyncExitStack() as stack:
        api: Api
        if args.model:
            batch.check_model([*args.served_model_name, args.model][0], [module.name for module in args.lora_modules])
            if batch.complete:
                return batch.close()
            api, vital = await stack.enter_async_context(_local_fleet(args, None, Exposition()))
        else:
            remote = RemoteApi(args.router, tls=router_certificates(args)).with_headers(key_headers(own_key(args)))
            api, vital = await stack.enter_async_context(contextlib.aclosing(remote)), []
            with explaining_router(args.router):
                info = await api.model_info()
            batch.check_model(info.model, [adapter.name for adapter in info.adapters])
        running = asyncio.create_task(batch.run(api))
        try:
            await until_stopped(running, *vital)
        finally:
            running.cancel()
            await asyncio.wait([running])
            status = batch.close()
        return status


async def _router(args: argparse.Namespace) -> None:
    server = Server(args.host, args.grpc_port, public_certificates(args), args.max_connection_age)
    monitoring, delay_s = monitor(args, server), args.drain_delay
    async with _routing(args, _load_text(args), server, monitoring, args.decode, args.prefill) as (_, vital):
        log.info("listening on %s", server.address)
        await until_stopped(*vital, drain=lambda: server.drain(delay_s), drain_s=delay_s + args.drain_timeout)


async def _gateway(args: argparse.Namespace) -> None:
    tls, listener = public_certificates(args), listen(args.host, args.port, "--port")
    remote = RemoteApi(args.router, tls=router_certificates(args), spread=True)
    from baton.gateway.api_keys import checking_keys
    from baton.gateway.server import serving_http

    async with (
        contextlib.AsyncExitStack() as stack,
        contextlib.aclosing(remote),
        checking_keys(remote, config_from(KeysConfig, args)) as api,
    ):
        loop, http = asyncio.get_running_loop(), None

        def ready() -> bool:
            return http is not None and not asyncio.run_coroutine_threadsafe(http.check_ready(), loop).exception(HUNG_S)

        monitoring = Monitoring(args, ready, alive=lambda: True)
        http = await stack.enter_async_context(
            serving_http(api, listener, monitoring, config_from(PortConfig, args), tls)
        )
        stack.callback(asyncio.create_task(warn_if_open(args, api)).cancel)
        log.info("listening on %s", join_address(args.host, listener.getsockname()[1]))
        await until_stopped(drain=lambda: http.drain(args.drain_delay), drain_s=args.drain_delay + args.drain_timeout)


async def _worker(args: argparse.Namespace) -> None:
    server = worker_server(args, args.host, args.grpc_port)
    monitoring = monitor(args, server)
    import_transformers_without_torch()
    from baton.launch.worker import run_worker

    await run_worker(args, server, monitoring)


def _load_text(args: argparse.Namespace) -> "ModelText":
    from baton.models.folder import open_model

    config = config_from(RouterConfig, args)
    folder = open_model(config)  # before the slow import, so that a wrong name is refused at once
    import_transformers_without_torch()
    from baton.router.text.model_text import ModelText

    return ModelText(folder, config)


@contextlib.asynccontextmanager
async def _local_fleet(
    args: argparse.Namespace, server: Server | None, exposition: Exposition
) -> AsyncIterator[tuple["CallerApi", list[asyncio.Task[Any]]]]:
    """A router whose workers are our children, and the tasks that fail if it cannot go on."""
    from baton.launch.children import metrics_addresses, running_workers

    if not (vars(args).get("cluster_secret") or vars(args).get("cluster_secret_file")):
        args.cluster_secret = secrets.token_hex(32)  # loopback is open to every user of this host
    config = config_from(EngineConfig, args)
    of_prefill = replace(
        config,
        tensor_parallel_size=args.prefill_tensor_parallel_size or config.tensor_parallel_size,
        pipeline_parallel_size=args.prefill_pipeline_parallel_size or config.pipeline_parallel_size,
    )
    seats = assign_workers(
        config, args.decode_workers, args.prefill_workers, args.split, usable_gpus(config), of_prefill
    )
    told = {"metrics_port": 0, "log_format": args.log_format, "otlp_traces_endpoint": args.otlp_traces_endpoint}
    with running_workers(seats, vars(config_from(WorkerConfig, args)) | told) as keepers:
        exposition.workers = lambda: metrics_addresses(keepers)
        text, serving = _load_text(args), asyncio.Event()
        importlib.import_module("baton.gateway.server")  # while the workers are still loading
        async with _routing(args, text, server, exposition, (), ()) as (api, vital):
            kept = [asyncio.create_task(keeper.run(api.router.fleet, text.commit, serving)) for keeper in keepers]
            try:
                await first_of(_connected(api.router.fleet, len(keepers)), *vital, *kept)
                serving.set()
                yield api, [*vital, *kept]
            finally:
                for task in kept:
                    task.cancel()


async def _connected(fleet: "Fleet", workers: int) -> None:
    while sum(fleet.connected()) < workers:
        await fleet.changed()


@contextlib.asynccontextmanager
async def _routing(
    args: argparse.Namespace,
    text: "ModelText",
    server: Server | None,
    exposition: Exposition,
    decode: Sequence[str],
    prefill: Sequence[str],
) -> AsyncIterator[tuple["CallerApi", list[asyncio.Task[Any]]]]:
    from baton.router.access.control import AccessControl
    from baton.router.caller import CallerApi
    from baton.router.monitoring.monitor import Monitor
    from baton.router.router import Router
    from baton.router.service import RouterService

    router = Router(text, config_from(FleetConfig, args))
    watcher = Monitor(router.fleet, text.names[0], config_from(TelemetryConfig, args))
    api = CallerApi(router, AccessControl(config_from(AccessConfig, args)), watcher)
    exposition.add(watcher.metrics)
    if server:
        service = RouterService(api, server.grpc, args.heartbeat_interval)
        await server.start(service.names, serving=False, authorize_reflection=service.check_caller)
    following = router.fleet.run(decode, prefill, server.set_serving if server else None)
    vital = [asyncio.create_task(job) for job in (following, api.access.run(), watcher.summarise())]
    try:
        yield api, vital
    finally:
        for task in vital:
            task.cancel()  # fails the requests in flight, while they can still be told
        await asyncio.wait(vital)
        if server:
            await server.stop()
