"""A worker of several processes: starts them or finds them, and ends them together.

Imports are inside the functions, so that a follower's heartbeats start before it spends seconds on torch.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NoReturn

from baton.cli.settings import config_from
from baton.core.errors import StartupError, first_line
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_gpu_count, check_parallel_sizes, check_world_size
from baton.engine.gpus import ranks_of, select_rank_gpu, usable_gpus
from baton.engine.ranks.topology import LOOPBACK, RankTopology
from baton.engine.ranks.watchdog import RankWatchdog, Shutdown
from baton.launch.logs import start_logging
from baton.launch.supervision import how_it_ended

if TYPE_CHECKING:
    from baton.engine.ranks.rendezvous import Rendezvous

_START_METHOD = "spawn"  # CUDA does not survive a fork
_EXIT_S = 2


def run_ranks(args: argparse.Namespace, place: RankTopology | None) -> NoReturn:
    """`place` is what torchrun has given this process. Without one it leads, and starts the others."""
    gc.disable()  # as for any service
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for a collective to return
    if not place:
        _lead(args)
    if place.ranks == 1:
        check_world_size(config_from(EngineConfig, args), place.ranks)
    from baton.engine.ranks.rendezvous import meet_under_torchrun
    from baton.kernels.shared_memory import create_file

    meeting = meet_under_torchrun(place)
    _Rank(args, place, meeting.sockets).run(create_file(), lambda: meeting)


def _lead(args: argparse.Namespace) -> NoReturn:
    import torch.multiprocessing

    from baton.engine.ranks.rendezvous import Rendezvous, loopback_store
    from baton.kernels.shared_memory import create_file
    from baton.models.config import read_config
    from baton.models.folder import open_model

    config = config_from(EngineConfig, args)
    check_gpu_count(config, usable_gpus(config), ranks := ranks_of(config))
    check_parallel_sizes(
        read_config(open_model(config)).spec, config.tensor_parallel_size, config.pipeline_parallel_size
    )
    files = args.parent.shared_memory if args.parent else [create_file() for _ in range(ranks)]
    context: Any = torch.multiprocessing.get_context(_START_METHOD)
    listener = socket.create_server((LOOPBACK, 0))
    port, sockets, followers = listener.getsockname()[1], {}, []
    os.environ["PYTHONSAFEPATH"] = "1"  # keeps the current folder off their import path
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, so that none starts with a traceback
    for rank in range(1, ranks):
        sockets[rank], theirs = socket.socketpair()
        with theirs:
            socket.send_fds(sockets[rank], [b"\n"], [files[rank]])
            followers.append(
                context.Process(target=_follow, args=(args, RankTopology(rank, ranks, rank, ranks), theirs, port))
            )
            followers[-1].start()
    signal.signal(signal.SIGINT, on_interrupt)
    leader = _Rank(args, RankTopology(0, ranks, 0, ranks), sockets, followers)
    leader.run(files[0], lambda: Rendezvous(loopback_store(port, listener), sockets, LOOPBACK))


def _follow(args: argparse.Namespace, place: RankTopology, leader: socket.socket, port: int) -> NoReturn:
    def meet() -> "Rendezvous":
        from baton.engine.ranks.rendezvous import Rendezvous, loopback_store

        return Rendezvous(loopback_store(port), {0: leader}, LOOPBACK)

    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start_logging(args.command, args.log_format)
    _, (file,), _, _ = socket.recv_fds(leader, 1, 1)
    _Rank(args, place, {0: leader}, spawned=True).run(file, meet)


class _Rank:
    def __init__(
        self,
        args: argparse.Namespace,
        place: RankTopology,
        sockets: dict[int, socket.socket],
        followers: Sequence[BaseProcess] = (),
        spawned: bool = False,
    ) -> None:
        """`followers` are those that it has started, and `spawned` says that the leader has started it."""
        self._args = args
        self._place = place
        self._followers = followers
        self._spawned = spawned
        self._ties = RankWatchdog(place.rank, sockets, args.peer_timeout, self._leave)

    def run(self, file: int, meet: Callable[[], "Rendezvous"]) -> NoReturn:
        place, config = self._place, config_from(EngineConfig, self._args)
        if place.local_rank:
            logging.getLogger("baton").setLevel(logging.WARNING)
        threading.excepthook = lambda crash: self._ties.block_if_shutting_down() and threading.__excepthook__(crash)
        logging.getLogger("concurrent.futures").addFilter(
            lambda _: self._ties.block_if_shutting_down()
        )  # of its callbacks
        try:
            check_world_size(config, place.ranks)
            select_rank_gpu(place.local_rank, place.local_ranks)
            import uvloop

            from baton.launch.rank_worker import run_rank

            uvloop.new_event_loop().run_until_complete(run_rank(self._args, place, meet(), self._ties, file))
        except StartupError as error:
            self._ties.end(Shutdown(str(error) if place.beside_leader else f"on {socket.gethostname()}, {error}"))
        except Exception as error:
            self._ties.block_if_shutting_down()
            traceback.print_exception(error)
            self._ties.end(Shutdown(f"{self._name(place.rank)} has crashed: {first_line(error)}"))
        self._ties.end(Shutdown())

    def _name(self, rank: int) -> str:
        pid = f" (pid {self._followers[rank - 1].pid})" if self._followers and rank else ""
        return f"rank {rank} of the {self._args.command} worker{pid}"

    def _leave(self, ending: Shutdown) -> NoReturn:
        """The first rank that is left on each host says why."""
        place, parent, cause = self._place, self._args.parent, ending.cause
        if ending.lost and self._followers and not ending.silent:
            (follower := self._followers[ending.lost - 1]).join(_EXIT_S)
            cause = cause if follower.exitcode is None else how_it_ended(follower.exitcode)
        if ending.lost is not None:
            cause = f"{self._name(ending.lost)} {cause}"
        for follower in self._followers:
            follower.kill()
        heir = ending.lost == 0 and place.rank == 1 and (ending.silent or not parent)  # `baton serve` sees a death
        if cause and parent and not place.rank:
            parent.report(error=cause)
        elif cause and (heir or not place.local_rank):
            print(f"baton {self._args.command}: {cause}", file=sys.stderr, flush=True)
        leader = multiprocessing.parent_process()
        if heir and ending.silent and self._spawned and leader and leader.pid == os.getppid():
            os.kill(os.getppid(), signal.SIGKILL)  # or it would keep its memory and its port
        for follower in self._followers:
            follower.join(_EXIT_S)
        os._exit(1 if cause else 0)
