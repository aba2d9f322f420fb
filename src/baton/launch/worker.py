"""Puts a prefill or decode worker together, watches its engine, and drains it."""

import argparse
import asyncio
import functools
import logging
import time

import torch

from baton.cli.settings import config_from
from baton.core.errors import StartupError
from baton.core.request import Event, Load
from baton.decode_service.service import DecodeService
from baton.engine.config import EngineConfig
from baton.engine.gpus import ranks_of
from baton.engine.loop import Engine
from baton.engine.startup import LoadedEngine, load_engine
from baton.kernels.shared_memory import SharedMemory, create_file
from baton.launch.lifetime import until_stopped
from baton.launch.monitoring import Monitoring
from baton.prefill_service.service import PrefillService
from baton.rpc.addresses import split_port
from baton.rpc.config import WorkerConfig
from baton.rpc.server import Server
from baton.telemetry.engine import EngineMetrics
from baton.telemetry.instruments import Observations

log = logging.getLogger(__name__)

Service = PrefillService | DecodeService

SERVICES: dict[str, type[Service]] = {"prefill": PrefillService, "decode": DecodeService}
_TICK_S = 0.05
_STEP_TIMEOUTS_S = {"cpu": 300, "cuda": 60}


def advertised_address(args: argparse.Namespace, server: Server, rank: int = 0) -> str:
    """Empty without the flag."""
    host, port = split_port(args.advertised_address or "")
    return host and f"{host}:{port + rank if port else server.port}"


async def run_worker(args: argparse.Namespace, server: Server, monitoring: Monitoring) -> None:
    """Of one rank."""
    parent, kind = args.parent, SERVICES[args.command]
    shared = (
        SharedMemory(parent.shared_memory[0], parent.workers, parent.index) if parent else SharedMemory(create_file())
    )
    loaded = load_engine(config_from(EngineConfig, args), shared, kind.generates_tokens)
    await serve(args, server, monitoring, loaded, kind(loaded, server.grpc, config_from(WorkerConfig, args)))


async def serve(
    args: argparse.Namespace,
    server: Server,
    monitoring: Monitoring,
    loaded: LoadedEngine,
    service: Service,
    *vital: asyncio.Future[None],
    asked_to_drain: asyncio.Future[None] | None = None,
) -> None:
    parent, config, loop = args.parent, config_from(WorkerConfig, args), asyncio.get_running_loop()
    gpu_memory = functools.partial(_gpu_memory, loaded.store.kernels.device)
    monitoring.add(metrics := EngineMetrics(service.generates_tokens, loaded.engine.config.blocks, gpu_memory))
    if isinstance(service, DecodeService):
        monitoring.add(service.metrics)

    def hear(events: list[Event], load: Load) -> None:
        service.on_events(events, load)
        metrics.on_events(events, load)

    engine_ended = loaded.engine.start(lambda events, load: loop.call_soon_threadsafe(hear, events, load))
    service.reporter.advertise(advertised_address(args, server), args.authority or "")
    await server.start(service.names)
    if parent:
        parent.report(address=server.address, metrics=monitoring.address, max_model_len=loaded.identity.max_model_len)
    else:
        log.info("listening on %s", server.address)

    async def drain() -> None:
        """The routers know which requests still need this worker, and end their calls when none does."""
        service.reporter.begin_draining()
        await server.begin_draining()
        while service.in_use:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_S)

    step_timeout_s = config.step_timeout or _STEP_TIMEOUTS_S[loaded.store.kernels.device.type]
    has_ranks = ranks_of(config_from(EngineConfig, args)) > 1
    watching = asyncio.create_task(_watch(loaded.engine, service, server, step_timeout_s, has_ranks))
    vital = (asyncio.wrap_future(engine_ended), watching, *vital, *service.fatal_errors)
    try:
        await until_stopped(*vital, drain=drain, drain_s=config.drain_timeout, asked=asked_to_drain)
    finally:
        watching.cancel()
        loaded.engine.stop()
        await server.stop()
        await service.close()


def _gpu_memory(device: torch.device) -> Observations:
    """From torch's own accounts: a call into CUDA from the scraper's thread could spoil a graph's capture."""
    if device.type != "cuda":
        return {}
    total = torch.cuda.get_device_properties(device).total_memory
    return {
        ("allocated",): torch.cuda.memory_allocated(device),
        ("reserved",): torch.cuda.memory_reserved(device),
        ("total",): total,
    }


async def _watch(engine: Engine, service: Service, server: Server, step_timeout_s: float, has_ranks: bool) -> None:
    """Heartbeats come from the event loop, so they alone would not show an engine that is stuck."""
    was_stuck = False
    while True:
        await asyncio.sleep(_TICK_S)
        service.reporter.send_heartbeats()
        since = engine.busy_since
        if (stuck := since is not None and time.monotonic() - since > step_timeout_s) != was_stuck:
            if has_ranks:  # a collective can hang between ranks that all seem well
                raise StartupError(f"a step has passed the --step-timeout of {step_timeout_s:g} s, so all ranks end")
            outcome = "is not over, so the engine counts as stuck" if stuck else "has ended after all"
            log.error("a step that passed the --step-timeout of %g s %s", step_timeout_s, outcome)
            service.set_stuck(was_stuck := stuck)
            await server.set_serving(True, alive=not stuck)
