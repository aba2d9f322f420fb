"""Names the protos' enum values for JSON, metrics and tables. A peer of a later version may send other values."""

from baton.v1.fleet_pb2 import WorkerHealth, WorkerRole
from baton.v1.inference_pb2 import RouteReason


def _lower_case_names(values: list[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {number: name.removeprefix(prefix).lower() for name, number in values if number}


ROUTE_REASONS = _lower_case_names(RouteReason.items(), "ROUTE_REASON_")
WORKER_HEALTHS = _lower_case_names(WorkerHealth.items(), "WORKER_HEALTH_")
WORKER_ROLES = _lower_case_names(WorkerRole.items(), "WORKER_ROLE_")
