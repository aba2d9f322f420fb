"""Puts each service together and runs it until a signal comes.

Imports are inside the functions: an install has only the extras for its own service, and `baton serve` starts its
workers before it spends seconds on its own imports.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib
import json
import logging
import shlex
import signal
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import TYPE_CHECKING, Any

import uvloop

from baton.cli.flags import LOCAL_ROUTER
from baton.cli.settings import config_from, explaining_router
from baton.cli.supervision import Child, running_workers
from baton.core.errors import StartupError
from baton.engine.config import EngineConfig
from baton.engine.gpus import seat_workers, usable_gpus
from baton.router.config import RouterConfig
from baton.rpc.api import Api, RemoteApi
from baton.rpc.channels import open_channel
from baton.rpc.config import WorkerConfig
from baton.rpc.endpoints import Server, join_address, listen

if TYPE_CHECKING:
    from baton.router.model_text import ModelText
    from baton.router.router import Router

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # until _until_stopped: starting up makes a million objects and hardly any garbage
    commands = {"serve": _serve, "batch": _batch, "router": _router, "gateway": _gateway}
    return uvloop.new_event_loop().run_until_complete(commands.get(args.command, _worker)(args)) or 0


async def _serve(args: argparse.Namespace) -> None:
    listener, server = listen(args.host, args.port, "--port"), Server(args.host, args.grpc_port)
    async with contextlib.AsyncExitStack() as http, _local_fleet(args, server) as (router, vital):
        from baton.gateway.server import serving_http

        # It closes after the router has, so that requests in flight are told why they end.
        await http.enter_async_context(serving_http(router, listener, docs=not args.disable_fastapi_docs))
        print(_welcome(router.text, join_address(args.host, listener.getsockname()[1]), server.address), flush=True)
        await _until_stopped(*vital)


async def _batch(args: argparse.Namespace) -> int:
    from baton.cli.batch import Batch

    batch = Batch(args)
    logging.getLogger("baton.router").setLevel(logging.WARNING)
    async with contextlib.AsyncExitStack() as stack:
        api: Api
        if args.model:
            batch.check_model([*args.served_model_name, args.model][0])
            if batch.complete:
                return batch.close()
            api, vital = await stack.enter_async_context(_local_fleet(args, None))
        else:
            api, vital = RemoteApi(await stack.enter_async_context(open_channel(args.router))), []
            with explaining_router(args.router):
                batch.check_model((await api.model_info()).model)
        running = asyncio.create_task(batch.run(api))
        try:
            await _until_stopped(running, *vital)
        finally:
            running.cancel()
            await asyncio.wait([running])
            status = batch.close()
        return status


async def _router(args: argparse.Namespace) -> None:
    server = Server(args.host, args.grpc_port)
    async with _routing(_load_text(args), server, args.decode, args.prefill) as (_, following):
        log.info("listening on %s", server.address)
        await _until_stopped(following)


async def _gateway(args: argparse.Namespace) -> None:
    listener = listen(args.host, args.port, "--port")
    from baton.gateway.server import serving_http

    docs = not args.disable_fastapi_docs
    async with open_channel(args.router) as channel, serving_http(RemoteApi(channel), listener, docs):
        log.info("listening on %s", join_address(args.host, listener.getsockname()[1]))
        await _until_stopped()


async def _worker(args: argparse.Namespace) -> None:
    server, parent = Server(args.host, args.grpc_port), args.parent
    from baton.decode_service.service import DecodeService
    from baton.engine.assembly import load_engine
    from baton.kernels.shared_memory import SharedMemory, create_file
    from baton.prefill_service.service import PrefillService

    kind: type[PrefillService | DecodeService] = PrefillService if args.command == "prefill" else DecodeService
    shared = SharedMemory(parent.shared_memory, parent.workers, parent.index) if parent else SharedMemory(create_file())
    loaded = load_engine(config_from(EngineConfig, args), shared, kind.samples)
    service, loop = kind(loaded, server.grpc, config_from(WorkerConfig, args)), asyncio.get_running_loop()
    engine_ended = loaded.engine.start(lambda events, load: loop.call_soon_threadsafe(service.on_events, events, load))
    await server.start(service.names)
    if parent:
        parent.report(address=server.address)
    else:
        log.info("listening on %s", server.address)
    try:
        await _until_stopped(asyncio.wrap_future(engine_ended))
    finally:
        loaded.engine.stop()
        await server.stop()
        await service.close()


def _load_text(args: argparse.Namespace) -> "ModelText":
    from baton.models.folder import open_model

    config = config_from(RouterConfig, args)
    folder = open_model(config)  # before the slow import, so that a wrong name is refused at once
    from baton.router.model_text import ModelText

    return ModelText(folder, config)


@contextlib.asynccontextmanager
async def _local_fleet(
    args: argparse.Namespace, server: Server | None
) -> AsyncIterator[tuple["Router", list[asyncio.Task[Any]]]]:
    """A router whose workers are our children, and the tasks that fail if it cannot go on."""
    config = config_from(EngineConfig, args)
    seats = seat_workers(config, args.decode_workers, args.prefill_workers, args.split, usable_gpus(config))
    with running_workers(seats, config_from(WorkerConfig, args)) as children:
        text = _load_text(args)
        importlib.import_module("baton.gateway.server")  # while the workers are still loading
        addresses = await asyncio.gather(*(child.report() for child in children))
        decode, prefill = addresses[: args.decode_workers], addresses[args.decode_workers :]
        async with _routing(text, server, decode, prefill) as (router, following):
            vital = [following, *(asyncio.create_task(_outlive(child, router.fleet.complete)) for child in children)]
            await _first_of(router.fleet.complete.wait(), *vital)
            yield router, vital
            for task in vital:
                task.cancel()


async def _outlive(child: Child, serving: asyncio.Event) -> None:
    try:
        await child.report()
    except StartupError as death:
        if child.role == "decode" or not serving.is_set():
            raise
        log.warning("%s; serving goes on without it", death)
        await asyncio.Future()


@contextlib.asynccontextmanager
async def _routing(
    text: "ModelText", server: Server | None, decode: Sequence[str], prefill: Sequence[str]
) -> AsyncIterator[tuple["Router", asyncio.Task[Any]]]:
    from baton.router.router import Router
    from baton.router.service import InferenceService

    router = Router(text, decode, prefill)
    if server:
        await server.start(InferenceService(router, server.grpc).names, serving=False)
    following = asyncio.create_task(router.fleet.run(server.set_serving if server else None))
    try:
        yield router, following
    finally:
        following.cancel()  # fails the requests in flight, while they can still be told
        await asyncio.wait([following])
        if server:
            await server.stop()


async def _until_stopped(*vital: Awaitable[Any]) -> None:
    """Returns on a signal or when something vital does, and raises if that does."""
    gc.freeze()  # or each full collection would pause every stream to walk the libraries' objects
    gc.enable()
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await _first_of(stopped.wait(), *vital)


async def _first_of(*awaitables: Awaitable[Any]) -> None:
    done, _ = await asyncio.wait(map(asyncio.ensure_future, awaitables), return_when=asyncio.FIRST_COMPLETED)
    for future in done:
        future.result()


def _welcome(text: "ModelText", http: str, grpc: str) -> str:
    route, prompt = "completions", dict[str, Any](prompt="The sky is blue because")
    if text.chats:
        route, prompt = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    curl = f"  curl http://{http}/v1/{route} -d {shlex.quote(json.dumps(prompt | {'max_tokens': 100}))}\n"
    chat = f"  baton chat{'' if grpc == LOCAL_ROUTER else f' --router {grpc}'}\n" if text.chats else ""
    return f"\nBaton is serving {text.names[0]}\n  REST  http://{http}/v1\n  gRPC  {grpc}\n\nTry:\n{curl}{chat}"
