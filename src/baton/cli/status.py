"""`baton status`: the fleet, as a router sees it."""

import argparse
import json

from google.protobuf.json_format import MessageToDict

from baton.cli.connections import explaining_router, own_key, router_certificates
from baton.core.errors import RequestError
from baton.rpc.api import key_headers, translating_errors
from baton.rpc.channels import open_blocking_channel, split_addresses
from baton.rpc.enums import WORKER_HEALTHS, WORKER_ROLES
from baton.rpc.tls import Certificates
from baton.v1 import fleet_pb2 as pb
from baton.v1.fleet_pb2_grpc import FleetServiceStub

_HEADINGS = ("ROLE", "ADDRESS", "HEALTH", "RUNNING", "WAITING", "BACKLOG", "HELD", "CACHED", "TOKENS/S", "WEIGHTS")


def status(args: argparse.Namespace) -> int:
    """The exit status is 0 if a decode worker is serving."""
    with explaining_router(args.router):
        fleet = _ask(split_addresses(args.router), router_certificates(args), own_key(args))
    if args.json:
        fields = MessageToDict(fleet, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields, indent=2))
    else:
        print(_table(fleet))
    return int(not any(w.role == pb.WORKER_ROLE_DECODE and w.health == pb.WORKER_HEALTH_SERVING for w in fleet.workers))


def _ask(addresses: list[str], tls: Certificates | None, key: str) -> pb.ListWorkersResponse:
    try:
        with (
            open_blocking_channel(addresses[0], tls) as channel,
            translating_errors(request := pb.ListWorkersRequest()),
        ):
            fleet: pb.ListWorkersResponse = FleetServiceStub(channel).ListWorkers(
                request, timeout=5, metadata=key_headers(key).pairs()
            )
            return fleet
    except RequestError:
        if len(addresses) == 1:
            raise
        return _ask(addresses[1:], tls, key)


def _table(fleet: pb.ListWorkersResponse) -> str:
    guessing = any(worker.guessed_tokens for worker in fleet.workers)
    rows = [_HEADINGS + ("ACCEPTED",) * guessing, *(_row(worker, guessing) for worker in fleet.workers)]
    # A row's last cell is not padded, so a problem can run across the columns that it leaves empty.
    widths = [max((len(row[i]) for row in rows if i < len(row) - 1), default=0) for i in range(len(rows[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(worker: pb.WorkerStatus, guessing: bool) -> tuple[str, ...]:
    role, health = WORKER_ROLES.get(worker.role, "unknown"), WORKER_HEALTHS.get(worker.health, "unknown")
    if worker.health == pb.WORKER_HEALTH_DOWN:
        return role, worker.address, health, worker.problem
    counts = map(str, (worker.running, worker.waiting, worker.backlog_tokens))
    shares = (f"{blocks / max(1, worker.blocks):.1%}" for blocks in (worker.held_blocks, worker.cached_blocks))
    rate = f"{worker.prompt_tokens_per_s:.0f}" if worker.prompt_tokens_per_s else "-"
    accepted = f"{worker.accepted_tokens / worker.guessed_tokens:.1%}" if worker.guessed_tokens else "-"
    return role, worker.address, health, *counts, *shares, rate, worker.fingerprint[:8], *[accepted] * guessing
