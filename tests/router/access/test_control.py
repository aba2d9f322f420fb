import pytest

from baton.router.access.control import AccessControl
from baton.router.config import AccessConfig


@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ({"host": "0.0.0.0"}, True),
        ({"host": "::", "ssl_cert_reqs": 1}, True),
        ({"host": "::", "ssl_cert_reqs": 2}, False),
        ({"host": "0.0.0.0", "admin_key": ["a"]}, False),
        ({}, False),
    ],
)
def test_a_router_that_strangers_could_use_says_so(settings, warned, caplog):
    AccessControl(AccessConfig(**settings))
    assert ("NO AUTHENTICATION" in caplog.text) == warned
