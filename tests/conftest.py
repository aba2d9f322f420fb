import os

import pytest
import torch

os.environ["BATON_DEVICE"] = "cpu"  # for the servers of tests that do not ask for another
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from tests.checkpoints import save_tiny_model


def pytest_addoption(parser):
    parser.addoption("--openapi", help="OpenAI's OpenAPI file, as JSON, to check REST answers against as well")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
