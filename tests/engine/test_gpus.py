import os

import pytest
import torch

from baton.core.errors import StartupError
from baton.core.placement import Split
from baton.engine import gpus
from baton.engine.config import EngineConfig


def assignments(names, decode=1, prefill=1, split=Split.AUTO, ranks=(1, 1)):
    config, of_prefill = (EngineConfig("model", gpu_memory_utilization=0.8, tensor_parallel_size=n) for n in ranks)
    chosen = gpus.assign_workers(config, decode, prefill, split, names, of_prefill)
    assert {worker.config.device for worker in chosen} == {"cuda" if names else "cpu"}
    return [(worker.role[0], worker.gpu, worker.config.gpu_memory_utilization) for worker in chosen]


def test_each_worker_has_its_own_gpu(caplog):
    assert assignments("ab") == [("d", "a", 0.8), ("p", "b", 0.8)]
    assert assignments("") == [("d", None, 0.8), ("p", None, 0.8)]
    assert assignments("a", split=Split.NEVER) == [("d", "a", 0.8)]
    assert not caplog.text


def test_too_few_gpus_cost_prefill_workers_and_the_log_says_so(caplog):
    assert assignments("a") == [("d", "a", 0.8)] and "serving colocated" in caplog.text
    assert [role for role, _, _ in assignments("abc", 2, 3)] == [
        "d",
        "d",
        "p",
    ] and "1 of 3 prefill workers" in caplog.text


def test_workers_that_must_share_a_gpu_divide_its_memory():
    assert assignments("a", split=Split.ALWAYS) == [("d", "a", 0.4), ("p", "a", 0.4)]
    assert assignments("ab", decode=3) == [("d", "a", 0.4), ("d", "b", 0.8), ("d", "a", 0.4)]


def test_each_rank_has_its_own_gpu():
    assert assignments("abcde", prefill=3, ranks=(2, 3)) == [("d", "a,b", 0.8), ("p", "c,d,e", 0.8)]
    assert assignments("abc", ranks=(2, 2)) == [("d", "a,b", 0.8)]
    assert assignments("abc", split=Split.ALWAYS, ranks=(2, 2)) == [("d", "a,b", 0.4), ("p", "c,a", 0.4)]
    with pytest.raises(StartupError, match=r"^--tensor-parallel-size 4 .* but it has 3"):
        assignments("abc", split=Split.ALWAYS, ranks=(4, 1))
    with pytest.raises(StartupError, match=r"^--prefill-tensor-parallel-size 4 "):
        assignments("abc", ranks=(1, 4))


@pytest.fixture
def host(monkeypatch):
    def pretend(count, driver=True):
        monkeypatch.delenv(gpus.VISIBLE, raising=False)
        monkeypatch.setattr(gpus, "_has_driver", lambda: driver)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


def usable(**flags):
    return gpus.usable_gpus(EngineConfig("model", **flags))


def test_gpus_keep_the_names_that_the_user_gave_them(host, monkeypatch):
    host(2)
    assert usable() == ["0", "1"] and usable(device="cpu") == usable(kernels="avx2") == []
    monkeypatch.setenv(gpus.VISIBLE, "3, GPU-8932f937,-1,0")
    assert usable(device="cuda") == ["3", "GPU-8932f937"]


def test_a_rank_sees_its_own_gpu_first(host, monkeypatch):
    host(3)
    monkeypatch.setenv(gpus.VISIBLE, "4,5,7")
    gpus.select_rank_gpu(3, 4)
    assert os.environ[gpus.VISIBLE] == "4,5,7"
    gpus.select_rank_gpu(1, 2)
    assert usable() == ["5", "7", "4"]


def test_a_gpu_that_cannot_be_used_is_explained(host, caplog):
    host(0, driver=False)
    assert usable() == [] and not caplog.text
    with pytest.raises(StartupError, match="no NVIDIA driver"):
        usable(device="cuda")
    host(0)
    assert usable() == [] and "running on the CPU, because" in caplog.text
