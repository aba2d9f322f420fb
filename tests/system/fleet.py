"""Routers and workers as separate processes, which can be stopped and started again on their ports."""

import contextlib
import random
import signal
import socket
import threading
import time

import grpc

from baton.client import Client, Whole
from baton.v1 import fleet_pb2, fleet_pb2_grpc
from tests.system.forked import Forked
from tests.system.processes import connect, wait_until

SERVING, DRAINING, DOWN = (
    fleet_pb2.WORKER_HEALTH_SERVING,
    fleet_pb2.WORKER_HEALTH_DRAINING,
    fleet_pb2.WORKER_HEALTH_DOWN,
)

_reservations = []


def free_port():
    """Below those that the system hands out, so that no connection takes it while its process is being restarted.

    Holding the UDP port of the same number keeps any test, in any process, from choosing it before it is used.
    """
    while True:
        address = ("127.0.0.1", random.SystemRandom().randrange(10_000, 30_000))
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(address)
            socket.create_server(address).close()
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if len(_reservations) > 100:
            _reservations.pop(0).close()
        return address[1]


class Member:
    def __init__(self, fleet, role, model, *flags, step_s=0):
        self.role, self.model, self.flags, self._fleet, self._step_s = role, model, flags, fleet, step_s
        self.address = self.dialled = f"127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        port = f"--grpc-port={self.address.split(':')[1]}"
        self.process = self._fleet.enter_context(Forked(self.role, self.model, port, *self.flags, step_s=self._step_s))
        self._fleet.processes.append(self.process)

    def signal(self, number):
        self.process.popen.send_signal(number)

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def kill(self):
        self.process.popen.kill()
        self.process.popen.wait()

    @property
    def exited(self):
        return self.process.popen.poll() is not None


class Fleet(contextlib.ExitStack):
    def __init__(self, model, step_s=0.003):
        super().__init__()
        self.model, self._step_s, self.workers, self.routers = model, step_s, [], []
        self.processes = []

    @property
    def log(self):
        return "".join(process.log for process in self.processes)

    def worker(self, role, *flags, model=None):
        defaults = ("--threads=1", "--kv-cache-memory-bytes=400M", "--max-model-len=1024", "--peer-timeout=2")
        self.workers.append(Member(self, role, model or self.model, *defaults, *flags, step_s=self._step_s))
        return self.workers[-1]

    def router(self, *flags):
        """Of all the workers so far. Returns once they are serving."""
        workers = [f"--{worker.role}={worker.dialled}" for worker in self.workers]
        self.routers.append(Member(self, "router", self.model, *workers, "--peer-timeout=2", "--split=always", *flags))
        self.wait_until_whole()
        return self.routers[-1]

    def client(self):
        return self.enter_context(Client(",".join(router.address for router in self.routers), timeout_s=200))

    def status(self, router=None):
        """By address, and empty if the router does not answer."""
        with connect((router or self.routers[0]).address) as channel, contextlib.suppress(grpc.RpcError):
            listed = fleet_pb2_grpc.FleetServiceStub(channel).ListWorkers(fleet_pb2.ListWorkersRequest(), timeout=5)
            return {worker.address: worker for worker in listed.workers}
        return {}

    def status_of(self, worker, router=None):
        return self.status(router).get(worker.dialled, fleet_pb2.WorkerStatus())

    def wait_for(self, worker, health):
        for router in self.routers:
            if not router.exited:
                wait_until(lambda router=router: self.status_of(worker, router).health == health, f"health {health}")

    def wait_until_whole(self):
        for member in (*self.workers, *self.routers):
            assert member.exited or member.process.address
        for worker in self.workers:
            self.wait_for(worker, DOWN if worker.exited else SERVING)

    def restart(self, member):
        member.kill()
        if member.role != "router":
            self.wait_for(member, DOWN)
        member.start()
        self.wait_until_whole()

    def busy_decode_worker(self):
        decode = [worker for worker in self.workers if worker.role == "decode"]
        return wait_until(lambda: next((w for w in decode if self.status_of(w).running), None), "a stream to run")

    def wait_until_empty(self):
        def empty():
            workers = self.status().values()
            return workers and not any(worker.running or worker.waiting or worker.held_blocks for worker in workers)

        wait_until(empty, "every pool to be empty", 30)


class Stream(threading.Thread):
    """Reads an answer in the background."""

    def __init__(self, client, prompt, **options):
        super().__init__(daemon=True)
        self._pieces, self._whole, self._error = client.stream(prompt, **options), Whole(), None
        self.tokens, self.longest_pause = 0, (0, 0)  # its length and its end
        self.start()

    def run(self):
        last = None
        try:
            for piece in self._pieces:
                self._whole.add(piece)
                self.tokens += sum(len(choice.token_ids) for choice in piece.choices)
                now = time.monotonic()
                self.longest_pause, last = max(self.longest_pause, (now - (last or now), now)), now
        except Exception as error:
            self._error = error

    def reach(self, tokens):
        wait_until(lambda: self.tokens >= tokens or not self.is_alive(), f"{tokens} tokens")
        assert self.is_alive(), self._error or "the stream ended too soon"

    def result(self):
        self.join()
        if self._error:
            raise self._error
        return self._whole.response()


def substance(response):
    """All that must not depend on how a request was served."""
    usage = response.usage
    return list(response.choices), list(response.prompts), usage.prompt_tokens, usage.completion_tokens
