import asyncio
import threading
import time

import pytest

from baton.core.errors import RequestError
from baton.models.folder import open_model
from baton.router import adapter_catalog, limits
from baton.router.config import RouterConfig
from baton.router.text.model_text import ModelText
from baton.v1.inference_pb2 import LoadAdapterRequest
from baton.v1.worker_pb2 import Naming as AdapterRecord
from tests.adapters import save_adapter


@pytest.fixture(scope="module")
def text(tiny_model, tmp_path_factory):
    config = RouterConfig(tiny_model, lora_folder=tmp_path_factory.mktemp("adapters"))
    save_adapter(config.lora_folder / "one", tiny_model)
    return ModelText(open_model(config), config)


def load(adapters, name):
    adapters.add(asyncio.run(adapters.read(LoadAdapterRequest(name=name, path="one", replace=True))), replace=True)


def test_at_the_limit_a_name_can_be_replaced_but_not_added(text, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ADAPTERS", 2)
    adapters = adapter_catalog.AdapterCatalog(text)
    for name in "aba":
        load(adapters, name)
    with pytest.raises(RequestError, match="the limit is 2 adapters"):
        load(adapters, "c")
    adapters.remove("a")
    load(adapters, "c")
    assert adapters.adapters.keys() == {"b", "c"}


def test_a_change_holds_over_an_earlier_one_from_a_clock_that_is_ahead(text):
    adapters = adapter_catalog.AdapterCatalog(text)
    adapters.registry.merge([AdapterRecord(name="a", stamp_ns=2 * time.time_ns())])
    load(adapters, "a")
    assert "a" in adapters.adapters


def test_files_are_not_read_on_the_event_loop(text, monkeypatch):
    threads = []
    real = adapter_catalog.open_adapter

    def open_adapter(*arguments, **options):
        threads.append(threading.current_thread())
        return real(*arguments, **options)

    monkeypatch.setattr(adapter_catalog, "open_adapter", open_adapter)
    load(adapter_catalog.AdapterCatalog(text), "a")
    assert threads and threading.current_thread() not in threads
