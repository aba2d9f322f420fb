"""How a worker comes by its adapters, and how long it keeps them."""

import asyncio
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from baton.core.errors import Code, RequestError
from baton.engine import adapters as module
from baton.engine.adapters import AdapterCache
from baton.engine.config import EngineConfig
from baton.models.adapter_reading import read_adapter
from baton.models.peft import open_adapter
from baton.models.peft.files import TENSORS
from tests.adapters import config_of, edit_options, save_adapter


@pytest.fixture
def refs(tiny_model, tmp_path):
    first, model = save_adapter(tmp_path / "first", tiny_model), config_of(tiny_model)
    folders = [edit_options(shutil.copytree(first, tmp_path / str(i)), lora_alpha=i) for i in range(1, 5)]
    return [open_adapter(folder, model).ref for folder in folders]


@pytest.fixture
def make(tiny_model):
    return lambda **flags: AdapterCache(
        EngineConfig(tiny_model, **{"enable_lora": True} | flags), config_of(tiny_model)
    )


@pytest.fixture
def readings(monkeypatch):
    """Notes each one. Those with a revision stand for downloads, and last until `arrived` is set."""

    class Readings(list):
        arrived = threading.Event()

    def read(ref, *rest):
        noted.append(ref)
        assert not ref.revision or noted.arrived.wait(60)
        return read_adapter(replace(ref, revision=""), *rest)

    noted = Readings()
    monkeypatch.setattr(module, "read_adapter", read)
    yield noted
    noted.arrived.set()


async def opened(adapters, ref):
    async with adapters.holding(ref) as weights:
        return weights


def test_callers_share_a_reading_that_outlives_any_of_them(make, refs, readings):
    async def run():
        adapters, ref = make(), replace(refs[0], revision="slow")
        first, *others = (asyncio.create_task(opened(adapters, ref)) for _ in range(3))
        await asyncio.sleep(0)
        first.cancel()
        readings.arrived.set()
        shared, same = await asyncio.gather(*others)
        assert same.deltas is shared.deltas
        assert (await opened(adapters, replace(ref, source="/a/copy"))).deltas is shared.deltas
        assert readings == [ref]

    asyncio.run(run())


def test_neither_memory_nor_a_folder_waits_behind_downloads(make, refs, readings):
    async def run():
        adapters = make()
        cached = await opened(adapters, refs[0])
        slow = [asyncio.create_task(opened(adapters, replace(refs[1], revision=str(i)))) for i in range(8)]
        await asyncio.sleep(0)
        assert (await opened(adapters, refs[0])).deltas is cached.deltas
        assert (await opened(adapters, refs[2])).ref == refs[2]
        assert not any(task.done() for task in slow)
        readings.arrived.set()
        await asyncio.gather(*slow)

    asyncio.run(run())


def test_the_latest_stay_and_so_do_those_in_use(make, refs, readings):
    async def run():
        adapters = make(max_cpu_loras=3, max_loras=1)
        async with adapters.holding(refs[0]):
            for index in (1, 2, 1, 3, 0, 1, 3, 2):
                await opened(adapters, refs[index])
        assert readings == [refs[index] for index in (0, 1, 2, 3, 2)]
        assert adapters._weights.keys() == {refs[index].digest for index in (0, 2, 3)}

    asyncio.run(run())


@pytest.mark.parametrize("flags", [{"max_cpu_loras": 2, "max_loras": 1}, {"max_cpu_loras": 0, "max_loras": 2}])
def test_one_more_than_fits_waits_for_room_and_is_not_passed(make, refs, flags):
    async def run():
        adapters = make(**flags)
        async with adapters.holding(refs[0]):
            async with adapters.holding(refs[1]):
                cancelled, *waiting = (asyncio.create_task(opened(adapters, refs[index])) for index in (3, 2, 0))
                await asyncio.sleep(0)
                cancelled.cancel()
                await asyncio.wait([cancelled])
                assert not adapters._reads and not any(task.done() for task in waiting)
            assert [weights.ref for weights in await asyncio.gather(*waiting)] == [refs[2], refs[0]]
        assert adapters._weights.keys() == {refs[0].digest, refs[2].digest}

    asyncio.run(run())


def test_a_reading_that_nobody_waits_for_keeps_its_room_until_it_ends(make, refs, readings):
    async def run():
        adapters = make(max_cpu_loras=1, max_loras=1)
        abandoned, waiting = (
            asyncio.create_task(opened(adapters, ref)) for ref in (replace(refs[0], revision="slow"), refs[1])
        )
        await asyncio.sleep(0)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        assert refs[1] not in adapters._reads and not waiting.done()
        readings.arrived.set()
        assert (await waiting).ref == refs[1] and list(adapters._weights) == [refs[1].digest]

    asyncio.run(run())


def test_content_that_has_moved_is_known_by_its_new_place(make, refs):
    async def run():
        adapters, moved = make(), replace(refs[0], source="/elsewhere")
        first = await opened(adapters, refs[0])
        second = await opened(adapters, moved)
        assert (first.ref, second.ref) == (refs[0], moved) and second.deltas is first.deltas

    asyncio.run(run())


def test_what_was_read_does_not_depend_on_the_files(make, refs):
    weights = asyncio.run(opened(make(), refs[0]))
    before, file = weights.deltas[0, "down"][0].b.clone(), Path(refs[0].source, TENSORS)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert before.any() and torch.equal(weights.deltas[0, "down"][0].b, before)


def test_a_refusal_names_its_cause_and_is_not_remembered(make, refs, caplog):
    async def refusal(adapters):
        with pytest.raises(RequestError) as caught:
            await opened(adapters, refs[0])
        assert caught.value.code is Code.FAILED_PRECONDITION
        return caught.value.message

    async def run():
        assert "--enable-lora" in await refusal(make(enable_lora=False))
        assert await refusal(make(max_lora_rank=7)) and "its rank is 8, and --max-lora-rank is 7" in caplog.text
        adapters, folder = make(), refs[0].source
        edit_options(folder, lora_alpha=100)
        assert "have changed since it was loaded" in await refusal(adapters)
        moved = shutil.move(folder, f"{folder}-moved")
        assert folder not in await refusal(adapters) and f"{folder} is not a folder" in caplog.text
        edit_options(shutil.move(moved, folder), lora_alpha=1)
        assert (await opened(adapters, refs[0])).ref == refs[0]

    asyncio.run(run())
