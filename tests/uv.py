"""Runs uv, which can resolve for other platforms and for the lowest versions, as pip cannot."""

import os
import subprocess
import sys

from tests.checkpoints import ROOT


def uv(*arguments, **variables):
    """Paths start at the repository's root."""
    line = [sys.executable, "-m", "uv", "--system-certs", "--no-python-downloads", *map(str, arguments)]
    result = subprocess.run(line, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
