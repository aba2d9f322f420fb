"""What setup.py builds, for tests that compile the kernels in some other way."""

import runpy
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


def extensions_on(machine):
    """Each build's name, and its Extension. Their paths start at ROOT."""
    with mock.patch("platform.machine", lambda: machine), mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    return {extension.name.rpartition("_")[2]: extension for extension in setup.call_args.kwargs["ext_modules"]}
