"""Installs of the last commit, outside the checkout."""

import os
import subprocess
import sys

import pytest

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import REAL_MODEL, ROOT
from tests.system.processes import Process, request_for

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

DAYS = request_for("Monday, Tuesday, Wednesday, " * 20 + "Monday, Tuesday,", 1)


def run(*line, **options):
    subprocess.run(list(map(str, line)), check=True, **options)


def install(environment, *requirements, **options):
    """Returns the environment's `baton`."""
    run(sys.executable, "-m", "venv", environment)
    run(
        environment / "bin/pip",
        "install",
        "--quiet",
        "--constraint",
        ROOT / "constraints.txt",
        *requirements,
        **options,
    )
    return environment / "bin/baton"


def serve(baton):
    with Process("serve", REAL_MODEL, program=baton, cwd=baton.parent) as server:
        response = server.stub().Generate(DAYS)
        assert response.choices[0].text == " Wednesday" and response.routes[0].transferred_blocks
        return server.stub().GetModelInfo(pb.GetModelInfoRequest()).exact, server.log


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which tests that too."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, clone)
    run(sys.executable, "-m", "build", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def test_a_wheel_a_git_url_and_an_install_without_a_compiler_all_serve(wheel, tmp_path):
    exact, _ = serve(install(tmp_path, f"{wheel}[all]"))
    assert exact

    from_git = ("--force-reinstall", "--no-deps", "--no-cache-dir", f"git+file://{ROOT}")
    exact, _ = serve(install(tmp_path, *from_git))
    assert exact

    exact, log = serve(install(tmp_path, *from_git, env=os.environ | {"CC": "false", "CXX": "false"}))
    assert not exact and "native kernels were not built" in log


def test_a_router_needs_neither_torch_nor_the_web_stack(wheel, tmp_path, real_server):
    baton = install(tmp_path, f"{wheel}[router]")
    assert not [path for name in ("torch", "fastapi") for path in tmp_path.glob(f"lib/*/site-packages/{name}")]
    workers = [f"--{role}={real_server.worker_address(role)}" for role in ("prefill", "decode")]
    with Process("router", REAL_MODEL, *workers, program=baton, cwd=tmp_path) as router:
        router.worker_address("decode")
        assert router.stub().Generate(DAYS).choices[0].text == " Wednesday"

    result = subprocess.run([baton, "serve", REAL_MODEL], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "baton serve: torch is not installed; add Baton's [all] extra: pip install '.[all]'\n"
