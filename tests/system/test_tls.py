"""TLS on the ports that clients call."""

import asyncio
import json
import socket
import subprocess
import urllib.request
from dataclasses import replace

import pytest

from baton.client import AsyncClient, Client, RequestError, Tls
from tests.certificates import Authority, client_context, flags_for
from tests.system.forked import Forked
from tests.system.processes import BATON, wait_until


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def caller(authority):
    return authority.issue("caller", "caller.test")


@pytest.fixture(scope="module")
def server(tiny_model, authority):
    flags = [*flags_for("ssl", authority.issue("server")), "--ssl-cert-reqs=2", "--prefill-workers=0"]
    with Forked("serve", tiny_model, *flags) as server:
        yield server


def complete(url, tls):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=client_context(tls))
    )
    with opener.open(f"{url}/v1/completions", json.dumps({"prompt": [5, 6], "max_tokens": 2}).encode()) as answer:
        return json.load(answer)


def test_both_apis_serve_a_client_with_a_certificate(server, caller):
    async def ask():
        async with AsyncClient(server.address, tls=caller) as client:
            return await client.model_info()

    assert server.url.startswith("https://") and complete(server.url, caller)["choices"]
    with Client(server.address, tls=caller) as client:
        assert list(client.stream([5, 6], max_tokens=2))[-1].routes
        assert asyncio.run(ask()) == client.model_info()


def test_neither_api_serves_any_other(server, caller, tmp_path):
    stranger = replace(Authority(tmp_path).issue("stranger"), ca_certs=caller.ca_certs)
    for tls in (Tls(caller.ca_certs), stranger):
        with pytest.raises(OSError):
            complete(server.url, tls)
    for tls in (False, Tls(caller.ca_certs), stranger):
        with Client(server.address, tls=tls) as client, pytest.raises(RequestError, match="cannot be reached"):
            client.model_info()
    with Client(server.address, tls=True) as client, pytest.raises(RequestError, match="not from a trusted authority"):
        client.model_info()


def test_a_client_is_told_that_its_router_has_no_tls(tiny_server):
    with Client(tiny_server.address, tls=True) as client, pytest.raises(RequestError, match="does not speak TLS"):
        client.model_info()


def test_commands_and_a_gateway_reach_a_router_over_tls(server, authority, caller, tmp_path):
    flags = [f"--router={server.address}", *flags_for("router", caller)]
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}}
    (requests := tmp_path / "in").write_text(json.dumps(line))
    for command in (["status"], ["chat", "-q=hi", "--max-tokens=2"], ["batch", f"-i={requests}", f"-o={tmp_path}/out"]):
        result = subprocess.run([BATON, *command, *flags], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    with Forked("gateway", *flags, *flags_for("ssl", replace(authority.issue("gateway"), ca_certs=None))) as gateway:
        assert complete(f"https://{gateway.address}", Tls(authority.file))["choices"]


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(server, authority, caller):
    def names():
        found = []
        for address in (server.address, server.url.removeprefix("https://")):
            (context := client_context(caller)).set_alpn_protocols(["h2", "http/1.1"])
            host, port = address.split(":")
            with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as connection:
                found.append(connection.getpeercert()["subjectAltName"][-1][1])
        return found

    assert names() == ["127.0.0.1"] * 2
    renewed = authority.issue("server", "127.0.0.1", "renewed.test")
    wait_until(lambda: names() == ["renewed.test"] * 2, "the new certificate")
    renewed.keyfile.write_bytes(caller.keyfile.read_bytes())
    wait_until(lambda: names() and "is not the key of" in server.log, "a warning")
    assert names() == ["renewed.test"] * 2 and complete(server.url, caller)["choices"]
    with pytest.raises(OSError):
        complete(server.url, Tls(caller.ca_certs))
