"""Every GPU kernel compiles for real chips. Triton keeps the binaries on disk, so only the first run is slow."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import ROOT
from tests.kernels.backends import ON_TRITON

pytestmark = [*ON_TRITON, pytest.mark.timeout(1800)]

# The most shared memory for one thread block, from NVIDIA's programming guide.
LIMITS = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
DTYPES = ("bfloat16", "float16")
LAUNCHED = {
    name for file in ROOT.glob("kernels/python/gpu/*.py") for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.M)
}


@pytest.fixture(scope="module")
def compilations():
    """Each chip's finished process. It compiles both types, since they share the slow sampling kernels."""

    def run(capability):
        command = [sys.executable, "-m", "tests.kernels.compiling", str(capability), *DTYPES]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)

    with ThreadPoolExecutor(len(LIMITS)) as pool:
        return dict(zip(LIMITS, pool.map(run, LIMITS), strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capability", LIMITS)
def test_every_kernel_compiles_at_real_shapes_and_fits_the_chip(compilations, capability, dtype):
    result = compilations[capability]
    assert result.returncode == 0, result.stderr
    binaries = [binary for binary in map(json.loads, result.stdout.splitlines()) if binary["dtype"] == dtype]
    assert {binary["name"] for binary in binaries} == LAUNCHED
    for binary in binaries:
        assert binary["size"] and binary["shared_bytes"] <= LIMITS[capability], binary
        assert binary["matrix_units"] == (binary["name"] in ("_attend", "_multiply", "_shrink", "_expand")), binary
