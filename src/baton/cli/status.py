"""`baton status`: shows the fleet, as a router sees it."""

import contextlib
import json

from google.protobuf.json_format import MessageToDict

from baton.cli.router_errors import explaining_router
from baton.cli.tool_settings import ClientConnection, StatusSettings
from baton.core.errors import RequestError
from baton.launch.connections import router_certificates
from baton.rpc.api import key_headers, translating_errors
from baton.rpc.channels import open_blocking_channel, split_addresses
from baton.rpc.enums import WORKER_HEALTHS, WORKER_ROLES
from baton.rpc.tls import Certificates
from baton.v1 import fleet_pb2 as pb
from baton.v1.fleet_pb2_grpc import FleetServiceStub

_HEADINGS = ("ROLE", "ADDRESS", "HEALTH", "RUNNING", "WAITING", "BACKLOG", "HELD", "CACHED", "TOKENS/S", "WEIGHTS")
_TIMEOUT_S = 5


def status(settings: StatusSettings) -> int:
    """The exit status is 0 if a decode worker is serving."""
    with explaining_router(settings.connection.router):
        fleet = _ask_any_router(settings.connection)
    if settings.json:
        fields = MessageToDict(fleet, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields, indent=2))
    else:
        print(_table(fleet))
    decode_healths = [worker.health for worker in fleet.workers if worker.role == pb.WORKER_ROLE_DECODE]
    return 0 if pb.WORKER_HEALTH_SERVING in decode_healths else 1


def _ask_any_router(connection: ClientConnection) -> pb.ListWorkersResponse:
    """Tries the routers in order. If all of them fail, it raises the last one's error."""
    tls = router_certificates(connection)
    *others, last = split_addresses(connection.router)
    for address in others:
        with contextlib.suppress(RequestError):
            return _list_workers(address, tls, connection.key)
    return _list_workers(last, tls, connection.key)


def _list_workers(address: str, tls: Certificates | None, key: str) -> pb.ListWorkersResponse:
    request = pb.ListWorkersRequest()
    with open_blocking_channel(address, tls) as channel, translating_errors(request):
        fleet: pb.ListWorkersResponse = FleetServiceStub(channel).ListWorkers(
            request, timeout=_TIMEOUT_S, metadata=key_headers(key).pairs()
        )
    return fleet


def _table(fleet: pb.ListWorkersResponse) -> str:
    speculates = any(worker.guessed_tokens for worker in fleet.workers)
    headings = [*_HEADINGS, "ACCEPTED"] if speculates else list(_HEADINGS)
    rows = [headings, *(_row(worker, speculates) for worker in fleet.workers)]
    # A row's last cell sets no width, so a worker's problem can run across the columns that its row leaves empty.
    widths = [max((len(row[i]) for row in rows if i < len(row) - 1), default=0) for i in range(len(headings))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(worker: pb.WorkerStatus, speculates: bool) -> list[str]:
    cells = [WORKER_ROLES.get(worker.role, "unknown"), worker.address, WORKER_HEALTHS.get(worker.health, "unknown")]
    if worker.health == pb.WORKER_HEALTH_DOWN:
        return [*cells, worker.problem]
    cells += [str(count) for count in (worker.running, worker.waiting, worker.backlog_tokens)]
    cells += [f"{blocks / max(1, worker.blocks):.1%}" for blocks in (worker.held_blocks, worker.cached_blocks)]
    cells.append(f"{worker.prompt_tokens_per_s:.0f}" if worker.prompt_tokens_per_s else "-")
    cells.append(worker.fingerprint[:8])
    if speculates:
        cells.append(f"{worker.accepted_tokens / worker.guessed_tokens:.1%}" if worker.guessed_tokens else "-")
    return cells
