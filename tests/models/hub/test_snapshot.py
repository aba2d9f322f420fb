"""Downloads and the cache, in this process, against a stand-in for the hub."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from baton.core.errors import StartupError
from baton.models import progress
from baton.models.config import read_config
from baton.models.folder import open_model
from baton.models.formats import open_tensors
from baton.models.hub import hashes, snapshot
from baton.models.peft import open_adapter
from baton.models.source import ModelSource
from tests.adapters import config_of, save_adapter
from tests.checkpoints import save_tiny_model
from tests.mock_hub import COMMIT, WEIGHTS, serving_hub
from tests.models.gguf.originals import file_of
from tests.system.processes import wait_until

REPOSITORY, SINGLE = "org/model", "model.safetensors"


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch, caplog):
    """The library has read its variables by now, so what it made of them is replaced."""
    caplog.set_level(logging.INFO, "baton")
    with serving_hub(Path(shutil.copytree(tiny_model, tmp_path / "hub")), tmp_path / "home") as server:
        endpoint = server.environment["HF_ENDPOINT"]
        for name in ("HF_TOKEN", "XDG_CACHE_HOME", "NO_PROXY"):
            monkeypatch.setenv(name, server.environment[name])
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(snapshot, "_backoff_until", 0)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        huggingface_hub.close_session()
        yield server
        # A request that was given up on retries in its thread. If it then found no hub, the library would close its
        # shared session under a later test.
        server.silent = False
        server.status = 0
        server.released.set()
        for thread in threading.enumerate():
            if thread.name == "baton-hub":
                thread.join()
        huggingface_hub.close_session()


@pytest.fixture(scope="module")
def sources(tiny_model, tmp_path_factory):
    gguf = tmp_path_factory.mktemp("gguf")
    shutil.copy(file_of("llama3"), gguf)
    shards = save_tiny_model(tmp_path_factory.mktemp("shards"), shard_size="200KB")
    adapter = save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    return {"single": tiny_model, "shards": shards, "gguf": gguf, "adapter": adapter}


@pytest.fixture(params=["single", "shards", "gguf", "adapter"])
def fetch(request, hub, sources, tiny_model):
    """Opens one kind of download as a worker would, and gives the digest of what it read."""
    hub.folder = Path(sources[request.param])
    if request.param == "adapter":
        return lambda: open_adapter(REPOSITORY, config_of(tiny_model), "v2").ref.digest
    return fetch_model


def fetch_model(revision="v2"):
    folder = open_model(ModelSource(REPOSITORY, revision))
    tensors = open_tensors(folder, read_config(folder))
    return [tensors.digest(name) for name in sorted(tensors.names)]


@pytest.fixture
def hashed(monkeypatch):
    """The names of the weights that have been hashed."""
    names, compute = [], hashes._hashes

    def noting(file, is_sha256):
        names.extend([file.name] * file.name.endswith(WEIGHTS))
        return compute(file, is_sha256)

    monkeypatch.setattr(hashes, "_hashes", noting)
    return names


def cached_weights(hub):
    return sorted(file for file in hub.cache.glob("*/snapshots/*/*") if file.name.endswith(WEIGHTS))


def overwrite_a_page(file):
    """With finite numbers, which only the hash can tell from the right ones."""
    with file.open("r+b") as stream:
        stream.seek(-8192, os.SEEK_END)
        stream.write(b"\x11" * 4096)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def fall_silent(hub, monkeypatch):
    hub.silent = True
    monkeypatch.setattr(snapshot, "BRIEF_WAIT_S", 0.1)


def test_a_download_is_hashed_once_however_often_it_is_opened(hub, fetch, hashed):
    assert fetch() == fetch()
    assert hashed == [file.name for file in cached_weights(hub)] != []
    assert len(hub.downloads) == len(hub.fetched)


def test_workers_that_start_together_download_and_hash_once(hub, hashed):
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(fetch_model, ["v2"] * 3)
    assert others == [first, first] and hashed == [SINGLE] and hub.downloads.count(SINGLE) == 1


@pytest.mark.parametrize("damage", [overwrite_a_page, truncate])
def test_weights_that_are_damaged_in_the_cache_are_downloaded_again(hub, fetch, damage, caplog):
    sound = fetch()
    damage(file := cached_weights(hub)[-1])
    assert fetch() == sound
    assert hub.downloads.count(file.name) == 2 and "it is downloaded again" in caplog.text


@pytest.mark.parametrize("links", [True, False], ids=["links", "plain files"])
def test_what_another_program_cached_is_checked_too(hub, links):
    file = Path(huggingface_hub.snapshot_download(REPOSITORY, revision="v2"), SINGLE)
    if not links:
        file.resolve().replace(file)
    overwrite_a_page(file)
    fetch_model()
    assert file.read_bytes() == (hub.folder / SINGLE).read_bytes()


def test_without_the_hub_damage_is_told_by_the_blobs_name_and_nothing_is_deleted(hub, monkeypatch):
    overwrite_a_page(file := Path(huggingface_hub.snapshot_download(REPOSITORY, revision="v2"), SINGLE))
    fall_silent(hub, monkeypatch)
    with pytest.raises(
        StartupError, match=f"{SINGLE} does not match the hub's hash.* once Hugging Face can be reached"
    ):
        fetch_model()
    assert file.exists()


def test_a_file_that_is_damaged_on_its_way_is_refused_and_not_kept(hub, fetch):
    hub.in_transit = lambda name, content: content[:-1] + bytes([content[-1] ^ name.endswith(WEIGHTS)])
    with pytest.raises(StartupError, match="was downloaded, but does not match the hub's hash"):
        fetch()
    hub.in_transit = lambda name, content: content
    assert not cached_weights(hub) and fetch()


def test_an_edited_settings_file_is_refused_and_the_way_out_works(hub):
    sound = fetch_model()
    file = next(hub.cache.rglob("tokenizer_config.json"))
    file.write_text("{}")
    with pytest.raises(StartupError, match=f"has been edited; delete {file.resolve()}, which it links to"):
        fetch_model()
    file.resolve().unlink()
    assert fetch_model() == sound


@pytest.mark.parametrize("kind", ["single", "gguf"])
def test_in_a_snapshot_given_as_a_folder_the_file_to_delete_is_not_the_link(hub, sources, kind):
    hub.folder = Path(sources[kind])
    fetch_model()
    truncate(file := cached_weights(hub)[0])
    with pytest.raises(StartupError, match=f"cut short .*; delete {file.resolve()}, which it links to"):
        folder = open_model(ModelSource(str(file.parent)))
        open_tensors(folder, read_config(folder))


def test_a_silent_hub_is_given_up_for_the_cache_and_not_waited_for_again(hub, fetch, monkeypatch, caplog):
    online = fetch()
    fall_silent(hub, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub.requests.clear()
    assert fetch() == fetch() == online
    assert wait_until(lambda: len(hub.requests), "the request to arrive") == 1
    assert f"using the cached copy of {REPOSITORY}" in caplog.text and "has not answered within" in caplog.text


def test_a_tokenizer_from_elsewhere_is_served_from_the_cache_too(hub, tiny_model, monkeypatch):
    source = ModelSource(tiny_model, tokenizer="org/tokenizer", tokenizer_revision="v2")
    online = open_model(source).other_tokenizer.path
    fall_silent(hub, monkeypatch)
    assert open_model(source).other_tokenizer.path == online and (online / "tokenizer.json").exists()
    assert SINGLE not in hub.fetched


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_fails_is_given_up_for_the_cache(hub, status, caplog):
    online = fetch_model()
    hub.status = status
    assert fetch_model() == online and f"the status {status}" in caplog.text


@pytest.mark.parametrize("has_settings", [False, True])
def test_a_silent_hub_ends_the_start_if_the_cache_lacks_the_model(hub, monkeypatch, has_settings):
    if has_settings:
        open_model(ModelSource(REPOSITORY, "v2"))
    fall_silent(hub, monkeypatch)
    monkeypatch.setattr(snapshot, "LONG_WAIT_S", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0)
    with pytest.raises(StartupError, match=r"cannot be fetched from Hugging Face: it has not answered within 0\.2 s"):
        fetch_model()


def test_a_commit_that_is_cached_needs_no_hub(hub):
    online = fetch_model()
    hub.requests.clear()
    assert fetch_model(COMMIT) == online and not hub.requests


def test_a_branch_is_followed_and_weights_that_did_not_change_are_kept(hub, hashed):
    fetch_model()
    hub.commit = "d" * 40
    fetch_model()
    assert open_model(ModelSource(REPOSITORY, "v2")).path.name == hub.commit
    assert hub.downloads.count(SINGLE) == 1 and hashed == [SINGLE]


def test_an_interrupted_download_is_removed_but_not_while_its_process_lives(hub):
    hub.in_transit = lambda name, content: content if name != SINGLE or hub.released.wait() else b""
    program = f"import huggingface_hub; huggingface_hub.hf_hub_download({REPOSITORY!r}, {SINGLE!r}, revision='v2')"
    with subprocess.Popen([sys.executable, "-c", program], env=hub.environment) as other:
        try:
            (part,) = wait_until(lambda: list(hub.cache.rglob("*.incomplete")), "the download to begin")
            open_model(ModelSource(REPOSITORY, "v2"))
            assert part.exists()
        finally:
            other.kill()
    hub.released.set()
    fetch_model()
    assert not list(hub.cache.rglob("*.incomplete"))


def test_a_download_logs_how_far_it_is_even_when_it_stalls(hub, monkeypatch, caplog):
    monkeypatch.setattr(progress, "INTERVAL_S", 0.01)
    (hub.folder / SINGLE).write_bytes(bytes(40 << 20))
    halfway = threading.Event()

    class Stalling(hub.RequestHandlerClass):
        def send_file(self, name, content):
            if name != SINGLE or self.command == "HEAD":
                return super().send_file(name, content)
            self.send_head(200, len(content), {})
            self.wfile.write(content[: 20 << 20])
            halfway.wait(120)
            self.wfile.write(content[20 << 20 :])

    hub.RequestHandlerClass = Stalling
    with ThreadPoolExecutor(1) as threads:
        done = threads.submit(open_model(ModelSource(REPOSITORY, "v2")).fetch, SINGLE)
        wait_until(lambda: f"downloading {SINGLE} of {REPOSITORY} (40.0 MiB): 50%" in caplog.text, "the progress")
        halfway.set()
        assert done.result()


def test_weights_that_cannot_fit_are_refused_before_the_first_is_fetched(hub, sources, monkeypatch):
    hub.folder = Path(sources["shards"])
    needed = sum(file.stat().st_size for file in hub.folder.glob("*.safetensors"))
    disk = shutil.disk_usage(hub.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=needed - 1))
    with pytest.raises(StartupError, match=f"the cache at {hub.cache} has no room for the weights .*--download-dir"):
        fetch_model()
    assert not cached_weights(hub)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "has no room for"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), "has no room for"),
        (RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)"), "has no room for"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS), "blobs"), "is read-only"),
    ],
)
def test_a_disk_that_fails_during_a_download_is_not_blamed_on_the_hub(hub, monkeypatch, error, words):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing)
    with pytest.raises(StartupError, match=f"the cache at {hub.cache} {words}"):
        fetch_model()


@pytest.mark.parametrize("settings", [{"quant_algo": "NVFP4"}, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}])
def test_a_modelopt_checkpoint_is_refused_by_name_before_its_weights_are_fetched(hub, settings):
    (hub.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(StartupError, match=r"hf_quant_config.json says that ModelOpt .*quant_algo '(NVFP4|FP8)'"):
        fetch_model()
    assert SINGLE not in hub.fetched
