import pytest

from tests.checkpoints import save_tiny_model


def pytest_addoption(parser):
    parser.addoption("--openapi", help="OpenAI's OpenAPI file, as JSON, to check REST answers against as well")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
