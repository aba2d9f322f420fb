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
TARGETS = [(capability, dtype) for capability in LIMITS for dtype in ("bfloat16", "float16")]
LAUNCHED = {
    name for file in ROOT.glob("kernels/python/gpu/*.py") for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.M)
}


@pytest.fixture(scope="module")
def compilations():
    def run(capability, dtype):
        line = [sys.executable, "-m", "tests.kernels.compiling", str(capability), dtype]
        return subprocess.run(
            line, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}
        )

    with ThreadPoolExecutor(min(len(TARGETS), os.cpu_count())) as pool:
        yield {target: pool.submit(run, *target) for target in TARGETS}


@pytest.mark.parametrize(("capability", "dtype"), TARGETS)
def test_every_kernel_compiles_at_real_shapes_and_fits_the_chip(compilations, capability, dtype):
    result = compilations[capability, dtype].result()
    assert result.returncode == 0, result.stderr
    binaries = [json.loads(line) for line in result.stdout.splitlines()]
    assert {binary["name"] for binary in binaries} == LAUNCHED
    for binary in binaries:
        assert binary["size"] and binary["shared_bytes"] <= LIMITS[capability], binary
        assert binary["matrix_units"] == (binary["name"] in ("_attend", "_multiply", "_shrink", "_expand")), binary
