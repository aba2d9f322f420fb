"""What is asked of a model hub, which is a small stand-in on loopback."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.mock_hub import COMMIT, serving_hub
from tests.models.families import folder_of
from tests.models.gguf.editing import edited
from tests.models.gguf.originals import FILES, SPLIT, file_of
from tests.models.test_loading import edit_config
from tests.system.processes import BATON, Process
from tests.system.refusals import only_complaint


@pytest.fixture
def hub(tmp_path):
    folder = Path(shutil.copytree(folder_of("Gemma 3 multimodal"), tmp_path / "hub"))
    with serving_hub(folder, tmp_path / "home") as server:
        yield server


def test_only_the_files_needed_are_fetched_and_then_serve_offline(hub):
    needed, index_file = {file.name for file in hub.folder.iterdir()}, hub.folder / "model.safetensors.index.json"
    index = json.loads(index_file.read_text())
    index["weight_map"]["vision_tower.more.weight"] = "eyes.safetensors"
    index_file.write_text(json.dumps(index))
    for name in ("eyes.safetensors", "consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (hub.folder / name).write_text("unneeded")
    for more in ({}, {"HF_HUB_OFFLINE": "1"}):
        with Process("serve", "org/model", "--revision=v2", env=hub.environment | more) as server:
            assert server.client().generate([5], max_tokens=1).usage.completion_tokens == 1
        assert hub.fetched == (set() if more else needed)
        hub.fetched.clear()
        # A cache that another program filled lacks files that it had no use for.
        for file in Path(hub.environment["HF_HOME"]).rglob("generation_config.json"):
            file.unlink()


def test_a_start_says_what_it_does_and_a_silent_hub_does_not_hold_up_the_next(hub):
    with Process("serve", "org/model", "--revision=v2", env=hub.environment) as server:
        assert server.address and server.log.splitlines()[0].endswith("starting, with the model org/model")
        for step in (r"downloading \S+\.safetensors of org/model \(", "loading the weights of org/model"):
            assert re.search(step, server.log)
    hub.silent = True
    with Process("serve", "org/model", "--revision=v2", env=hub.environment) as server:
        assert server.client().generate([5], max_tokens=1).usage.completion_tokens == 1
        assert "using the cached copy of org/model" in server.log and "downloading" not in server.log


def test_a_download_that_keeps_breaking_ends_in_a_line_that_names_the_file(hub):
    hub.in_transit = lambda name, content: b"" if name.endswith(".safetensors") else content
    with Process("decode", "org/model", "--revision=v2", env=hub.environment) as worker:
        assert worker.popen.wait() == 1
        assert ".safetensors of org/model cannot be fetched" in worker.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        (["--revision=v3"], {}, "no such revision"),
        (["--hf-token=other"], {}, "is gated: accept its terms"),
        ([], {"model_type": "mamba"}, "Baton serves llama"),
        ([], {"text_config": {"intermediate_size": 2**30}}, "the weights need"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_fetched(hub, flags, config, message):
    edit_config(hub.folder, **config)
    line = [BATON, "serve", "org/model", "--port=0", "--grpc-port=0", "--revision=v2", *flags]
    result = subprocess.run(line, capture_output=True, text=True, env=hub.environment)
    assert result.returncode == 1 and message in only_complaint(result.stderr)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


@pytest.fixture
def gguf_hub(hub):
    """As such repositories are: a stub of a config, a file for each type, and a subfolder for a split model."""
    shutil.rmtree(hub.folder)
    (hub.folder / "Q8_0").mkdir(parents=True)
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    shutil.copy(file_of("llama3"), hub.folder)
    edited(file_of("llama3"), hub.folder / "huge-F16.gguf", {"llama.feed_forward_length": 2**31 - 32})
    for file in FILES.glob(f"{SPLIT}-*"):
        shutil.copy(file, hub.folder / "Q8_0")
    return hub


def test_only_the_chosen_gguf_model_is_fetched_and_then_serves_offline(gguf_hub):
    parts = {f"Q8_0/{file.name}" for file in FILES.glob(f"{SPLIT}-*")}
    offline = [f"org/model/{min(parts)}", f"--revision={COMMIT}"]  # the revision that a restarted worker is given
    for arguments, more in ((["org/model:q8_0", "--revision=v2"], {}), (offline, {"HF_HUB_OFFLINE": "1"})):
        with Process("serve", *arguments, env=gguf_hub.environment | more) as server:
            assert server.client().generate("Hi", max_tokens=1).usage.completion_tokens == 1
        assert gguf_hub.fetched == (set() if more else parts)
        gguf_hub.fetched.clear()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/model"], "has 3 GGUF models; choose with org/model:TYPE"),
        (["org/model:Q4_0", "--hf-token=other"], "is gated: accept its terms"),
        (["org/model:F16"], "the weights need"),
    ],
)
def test_a_refusal_comes_before_a_gguf_file_is_fetched(gguf_hub, arguments, message):
    line = [BATON, "serve", *arguments, "--port=0", "--grpc-port=0", "--revision=v2"]
    result = subprocess.run(line, capture_output=True, text=True, env=gguf_hub.environment)
    assert result.returncode == 1 and message in only_complaint(result.stderr)
    assert not any(name.endswith(".gguf") for name in gguf_hub.fetched)
