"""`baton bench`, run in the test's own process."""

import json

from baton.cli.bench import bench
from baton.cli.settings import read_settings


def run_bench(*flags, **environment):
    return bench(read_settings(["bench", *map(str, flags)], environment, print))


def measure(folder, *flags, status=0):
    """Returns the runs, as their JSON file has them."""
    file = folder / "runs.json"
    assert run_bench(*flags, "--json-file", file) == status
    return json.loads(file.read_text())["runs"]
