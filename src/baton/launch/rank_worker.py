"""Puts one rank of a worker together, and runs it."""

import argparse
import asyncio
import logging
from dataclasses import replace

from baton.cli.settings import config_from, own_version
from baton.core.errors import StartupError
from baton.core.layout import Rank, Shard
from baton.decode_service.rank import DecodeRank
from baton.engine import host
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_gpu_count
from baton.engine.gpus import usable_gpus
from baton.engine.ranks.model_digest import describe_model
from baton.engine.ranks.rendezvous import Rendezvous, form_world
from baton.engine.ranks.topology import RankTopology
from baton.engine.ranks.watchdog import RankWatchdog
from baton.engine.ranks.world import World
from baton.engine.startup import LoadedRank, load_engine, load_rank
from baton.kernels.shared_memory import SharedMemory
from baton.launch.lifetime import until_stopped
from baton.launch.monitoring import monitor
from baton.launch.ports import worker_server
from baton.launch.worker import SERVICES, advertised_address, serve
from baton.prefill_service.rank import PrefillRank
from baton.rpc.addresses import is_loopback, join_address
from baton.rpc.config import ClusterConfig, WorkerConfig
from baton.rpc.server import Server
from baton.telemetry.export import export_spans

log = logging.getLogger(__name__)

# Ranks may differ in these, and do not tell each other of them.
_OF_A_HOST = ("threads", "device", "kv_cache_memory_bytes", "gpu_memory_utilization", *vars(ClusterConfig()))
_EVERY_ADDRESS = ("0.0.0.0", "::")


async def run_rank(
    args: argparse.Namespace, place: RankTopology, meeting: Rendezvous, ties: RankWatchdog, file: int
) -> None:
    """Returns only on the leader. `file` is for this rank's weights."""
    parent, kind, worker_config = args.parent, SERVICES[args.command], config_from(WorkerConfig, args)
    server, address = _listen(args, place, meeting)
    monitoring = None if place.rank else monitor(args, server)
    first, processes = (parent.index, parent.workers) if parent else (0, place.local_ranks)
    shared = SharedMemory(file, processes, first + place.local_rank)
    config = replace(config_from(EngineConfig, args), threads=args.threads or max(1, host.usable_cores() // processes))
    check_gpu_count(config, gpus := usable_gpus(config), place.local_ranks)
    shard, device = (
        Shard(config.tensor_parallel_size, config.pipeline_parallel_size, place.rank),
        "cuda" if gpus else "cpu",
    )
    world = form_world(place, meeting, _settings(args, device), shard, device)

    if not place.on_one_host:
        world.check_same(describe_model(config))
    loaded = (load_rank if place.rank else load_engine)(config, shared, kind.generates_tokens, world)
    ranks = world.all_gather_object(Rank(address, loaded.store.box, place.beside_leader))
    if isinstance(loaded, LoadedRank):
        follower = (
            PrefillRank(loaded, server.grpc, worker_config, ranks[0].address)
            if args.command == "prefill"
            else DecodeRank(loaded, server.grpc, worker_config)
        )
        await server.start(follower.names)
        _wait_for_all(world, ties)
        log.info("serving as rank %d of %d, on %s", place.rank, place.ranks, server.address)
        await _follow(loaded, ties, worker_config)
        await server.stop()
        await follower.close()
        await asyncio.Future()  # until the leader ends the worker
    else:
        service = kind(loaded, server.grpc, worker_config, ranks)
        _wait_for_all(world, ties)
        log.info(
            "%d ranks (tensor %d by pipeline %d), at %s",
            *(shard.ranks, shard.tensor, shard.pipeline, ", ".join(rank.address for rank in ranks)),
        )
        stop, drain = (asyncio.wrap_future(ties.asked[word]) for word in ("stop", "drain"))
        assert monitoring
        with export_spans(args.command, args.otlp_traces_endpoint):
            await serve(args, server, monitoring, loaded, service, stop, asked_to_drain=drain)


def _listen(args: argparse.Namespace, place: RankTopology, meeting: Rendezvous) -> tuple[Server, str]:
    """With the address that the other ranks dial."""
    if is_loopback(args.host) and not is_loopback(meeting.host):
        raise StartupError(f"ranks on other hosts cannot reach --host {args.host}; give 0.0.0.0, or {meeting.host}")
    if args.grpc_port + place.ranks - 1 > 65535:
        raise StartupError(f"each rank listens on --grpc-port plus its rank, so {args.grpc_port} is too high")
    only_for_leader = args.command == "decode" and place.rank and place.on_one_host
    host = meeting.host if only_for_leader else args.host
    server = worker_server(args, host, args.grpc_port and args.grpc_port + place.rank)
    if args.advertised_address and not place.beside_leader:
        return server, advertised_address(args, server, place.rank)
    return server, join_address(meeting.host if host in _EVERY_ADDRESS else host, server.port)


def _settings(args: argparse.Namespace, device: str) -> dict[str, object]:
    given = vars(config_from(EngineConfig, args)) | vars(config_from(WorkerConfig, args))
    flags = {f"--{name.replace('_', '-')}": value for name, value in given.items() if name not in _OF_A_HOST}
    return {"Baton's version": own_version(), "the command": args.command, "the device": device, **flags}


def _wait_for_all(world: World, ties: RankWatchdog) -> None:
    ties.say("loaded")
    world.all_gather_object(None)


async def _follow(loaded: LoadedRank, ties: RankWatchdog, config: WorkerConfig) -> None:
    """A signal to any rank is meant for the worker, so a follower passes it on, and works while the leader drains."""

    async def drain() -> None:
        ties.say("drain")
        await asyncio.Future()

    await until_stopped(asyncio.wrap_future(loaded.follower.start()), drain=drain, drain_s=config.drain_timeout)
    ties.say("stop")
