import pytest

from tests.checkpoints import REAL_MODEL
from tests.system.processes import Process


@pytest.fixture(scope="session")
def real_server():
    """The default topology, as `make serve` runs it."""
    with Process("serve", REAL_MODEL) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Process("serve", tiny_model, "--split=always") as server:
        yield server
