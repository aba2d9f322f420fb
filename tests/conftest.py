import gc
import os

import pytest
import torch

os.environ["BATON_DEVICE"] = "cpu"  # for the servers of tests that do not ask for another
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from tests.checkpoints import save_tiny_model


def pytest_addoption(parser):
    parser.addoption("--openapi", help="OpenAI's OpenAPI file, as JSON, to check REST answers against as well")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files that allow their tests the most time go first, so that no core is left alone with one at the end."""

    def timeout_of_file(item):
        marker = item.getparent(pytest.Module).get_closest_marker("timeout")
        return marker.args[0] if marker else 0

    items.sort(key=timeout_of_file, reverse=True)


def pytest_collection_finish():
    """Otherwise each full collection of garbage would walk the million objects of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup():
    """Tiny models gain nothing from more threads, and idle ones would spin on the cores that other tests need."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
