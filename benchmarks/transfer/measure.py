"""Measures KV transfer between two processes on loopback: its throughput, or what it adds to a first token."""

import argparse
import asyncio
import importlib.util
import logging
import multiprocessing
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import grpc
import uvloop

from baton.engine.store import PoolStore
from baton.kv_transfer import peers
from baton.kv_transfer.fetcher import Fetcher
from baton.kv_transfer.frames import Assembler
from baton.rpc.channels import open_blocking_channel, open_channel
from baton.rpc.config import WorkerConfig
from baton.v1.inference_pb2 import GenerateRequest
from baton.v1.inference_pb2_grpc import InferenceServiceStub
from baton.v1.kv_transfer_pb2 import TransferRequest
from benchmarks.transfer import source as transfer_source
from benchmarks.transfer.source import BLOCKS, PIECE_BYTES, SHAPE, random_pool

_PROMPT_TOKENS = 2048
_TOTAL_BYTES = BLOCKS * SHAPE.block_bytes
_BARE = "bare gRPC frames"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer.measure", description=__doc__)
    parser.add_argument("--first-token", metavar="MODEL", help=f"serve this, and time {_PROMPT_TOKENS}-token prompts")
    parser.add_argument(
        "--transport", choices=["grpc", "nixl"], action="append", help="default: all that are installed"
    )
    parser.add_argument("--rounds", type=int, default=9, help="how many times to measure each, after a warm-up")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    transports = args.transport or ["grpc", *(["nixl"] if importlib.util.find_spec("nixl") else [])]
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if args.first_token:
        for transport in transports:
            _first_token(args.first_token, transport, args.rounds)
        return
    logging.getLogger("baton.kv_transfer").addHandler(_NoFallback(logging.WARNING))
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    source = spawn.Process(target=transfer_source.serve, args=(theirs, "nixl" if "nixl" in transports else "grpc"))
    source.start()
    theirs.close()
    with ours:
        address, socket_address = ours.recv()
        uvloop.run(_throughput(address, socket_address, transports, args.rounds))
    source.join()


class _NoFallback(logging.Handler):
    """Turns the warning about a fallback into an error, or gRPC's figure would be reported as NIXL's."""

    def emit(self, record: logging.LogRecord) -> None:
        raise RuntimeError(record.getMessage())


async def _throughput(address: str, socket_address: tuple[str, int], transports: list[str], rounds: int) -> None:
    """The methods take turns, so that a busy moment of the machine's touches them all."""
    store = random_pool()
    fetchers = {name: Fetcher(store, WorkerConfig(kv_transport=name)) for name in transports}
    targets = random.Random(0).sample(range(BLOCKS), BLOCKS)
    expected = [hash(store.read([block], slice(None))) for block in range(BLOCKS)]
    async with open_channel(address, options=peers.OPTIONS) as channel:
        methods: dict[str, Callable[[], Awaitable[None]]] = {
            "raw socket": partial(asyncio.to_thread, _raw_socket, socket_address),
            _BARE: partial(_bare_frames, channel),
        } | {f"{name}, pool to pool": partial(_fetch, fetchers[name], address, store, targets) for name in transports}
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
        for _ in range(1 + rounds):
            for name, method in methods.items():
                store.cache.data.zero_()
                runs[name].append(await _timed(method))
                if "pool" in name and [hash(store.read([block], slice(None))) for block in targets] != expected:
                    raise RuntimeError(f"{name}: the blocks that arrived are not those sent")
    for fetcher in fetchers.values():
        await fetcher.close()

    print(f"{_TOTAL_BYTES / 1e6:.0f} MB each time; medians of {rounds}")
    print(f"{'':20}{'GB/s':>6}{'range':>14}{'of socket':>11}{'of bare':>9}{'longest loop pause':>20}")
    rates = {name: [_TOTAL_BYTES / seconds / 1e9 for seconds, _ in times[1:]] for name, times in runs.items()}
    raw, bare = statistics.median(rates["raw socket"]), statistics.median(rates[_BARE])
    for name, own in rates.items():
        rate, pause_ms = statistics.median(own), statistics.median(pause for _, pause in runs[name][1:]) * 1000
        spread = f"{min(own):.2f}-{max(own):.2f}"
        print(f"{name:20}{rate:6.2f}{spread:>14}{rate / raw:11.0%}{rate / bare:9.0%}{pause_ms:17.1f} ms")


async def _timed(method: Callable[[], Awaitable[None]]) -> tuple[float, float]:
    """Returns the seconds that a method took, and the longest that it delayed a timer on the event loop."""
    nap_s = 0.005
    longest_s = 0.0

    async def watch() -> None:
        nonlocal longest_s
        while True:
            before = time.perf_counter()
            await asyncio.sleep(nap_s)
            longest_s = max(longest_s, time.perf_counter() - before - nap_s)

    watcher = asyncio.create_task(watch())
    began = time.perf_counter()
    await method()
    watcher.cancel()
    return time.perf_counter() - began, longest_s


def _raw_socket(address: tuple[str, int]) -> None:
    piece = bytearray(PIECE_BYTES)
    with socket.create_connection(address) as connection:
        while connection.recv_into(piece):
            pass


async def _bare_frames(channel: grpc.aio.Channel) -> None:
    frames: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream("/Bare/Frames")
    async for _ in frames(b""):
        pass


async def _fetch(fetcher: Fetcher, address: str, store: PoolStore, targets: list[int]) -> None:
    await fetcher.fetch(address, TransferRequest(fingerprint="bench"), Assembler(store, "bench", 0, targets), None)


def _first_token(model: str, transport: str, rounds: int) -> None:
    line = [sys.executable, "-m", "baton", "serve", model, "--split=always", f"--kv-transport={transport}"]
    line += ["--host=127.0.0.1", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next((found[1] for text in server.stdout or () if (found := re.search(r"gRPC  (\S+)", text))), "")
            if not address:
                sys.exit("the server did not start")
            with open_blocking_channel(address) as channel:
                times = [_time_prompt(InferenceServiceStub(channel), seed) for seed in range(1 + rounds)][1:]
        finally:
            server.terminate()
    first_ms, transfer_ms = map(statistics.median, zip(*times, strict=True))
    shares = [transfer / first for first, transfer in times]
    print(
        f"{transport}: first token in {first_ms:.0f} ms, of which transfer {transfer_ms:.1f} ms:",
        f"{statistics.median(shares):.2%} (median of {rounds}; at most {max(shares):.2%})",
    )


def _time_prompt(stub: InferenceServiceStub, seed: int) -> tuple[float, float]:
    """The milliseconds to the first token of a prompt that no cache holds, and those of them that transfer added."""
    prompt = random.Random(seed).choices(range(3, 200), k=_PROMPT_TOKENS)
    began = time.perf_counter()
    (route,) = stub.Generate(GenerateRequest(tokens={"ids": prompt}, stopping={"max_tokens": 1})).routes
    if route.transferred_blocks != (_PROMPT_TOKENS - 1) // SHAPE.block_tokens:
        raise RuntimeError(f"only {route.transferred_blocks} blocks were transferred")
    return (time.perf_counter() - began) * 1000, route.timing.transfer_ms


if __name__ == "__main__":
    main()
