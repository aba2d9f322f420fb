"""A cache that may not be written. Each start is a process, which as root gives up its right to write anywhere."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mock_hub import COMMIT, serving_hub
from tests.models.hub.test_snapshot import overwrite_a_page

UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
FILL = "import huggingface_hub; huggingface_hub.snapshot_download('org/model', revision='v2', ignore_patterns='gen*')"
START = """
import logging
from baton.models.folder import open_model
from baton.models.hub import hashes
from baton.models.source import ModelSource

logging.basicConfig(level=logging.INFO)
hashes._QUIET_BYTES = 0
print(*open_model(ModelSource("org/model", "v2")).weight_files(spare="^$")[0])
"""


@pytest.fixture
def hub(tiny_model, tmp_path):
    with serving_hub(Path(shutil.copytree(tiny_model, tmp_path / "hub")), tmp_path / "home") as server:
        server.cache.mkdir(parents=True)
        yield server
        subprocess.run(["chmod", "-R", "u+w", server.cache], check=True)


def fill(hub):
    """As another program would, which has no use for one of the files."""
    subprocess.run([sys.executable, "-c", FILL], env=hub.environment, check=True, capture_output=True)


def start(hub):
    subprocess.run(["chmod", "-R", "a-w", hub.cache], check=True)
    line = [*UNPRIVILEGED, sys.executable, "-c", START]
    return subprocess.run(line, env=hub.environment, capture_output=True, text=True)


def test_it_serves_what_it_holds_though_the_branch_has_moved_and_hashes_that_once(hub):
    fill(hub)
    hub.commit = "d" * 40
    first, second = start(hub), start(hub)
    assert first.stdout == second.stdout and first.stdout.endswith(f"{COMMIT}/model.safetensors\n"), first.stderr
    assert "checking model.safetensors" in first.stderr and "checking" not in second.stderr
    assert "the cache lacks generation_config.json" in first.stderr


def test_its_damaged_weights_are_refused(hub):
    fill(hub)
    overwrite_a_page(file := next(hub.cache.rglob("model.safetensors")))
    assert f"the cache is read-only; delete {file.resolve()}" in start(hub).stderr


def test_one_that_lacks_the_model_is_not_blamed_on_the_hub(hub):
    assert f"cannot be kept in the cache at {hub.cache} (Permission denied" in start(hub).stderr.splitlines()[-1]


def test_one_that_lacks_the_weights_is_not_blamed_on_the_hub(hub):
    fill(hub)
    next(hub.cache.rglob("model.safetensors")).unlink()
    assert f"the cache at {hub.cache} is read-only, and lacks the weights" in start(hub).stderr.splitlines()[-1]
