"""Writes what `baton serve` prints once it serves."""

import json
import shlex
import ssl
from typing import Any

from baton.launch.services import ServerInfo
from baton.rpc.config import LOCAL_ROUTER, PortConfig


def welcome(server: ServerInfo, ports: PortConfig) -> str:
    """The commands in it work as they are, once the words in capitals are filled in."""
    url = f"{'https' if ports.ssl_certfile else 'http'}://{server.rest_address}/v1"
    examples = [_curl_command(server, ports, url)]
    if server.has_chat_template:
        examples.append(_chat_command(server, ports))
    if ports.ssl_certfile:
        examples.append(
            "# Use a host that the certificate names. A private authority needs --cacert, or --router-ca-certs."
        )
    lines = ["", f"Baton is serving {server.model_name}", f"  REST  {url}", f"  gRPC  {server.grpc_address}", ""]
    lines += ["Try:", *(f"  {example}" for example in examples), ""]
    return "\n".join(lines)


def _curl_command(server: ServerInfo, ports: PortConfig, url: str) -> str:
    body: dict[str, Any]
    if server.has_chat_template:
        command = f"curl {url}/chat/completions"
        body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    else:
        command = f"curl {url}/completions"
        body = {"prompt": "The sky is blue because"}
    if ports.ssl_cert_reqs == ssl.CERT_REQUIRED:
        command += " --cert CERT --key CERT_KEY"
    if server.needs_key:
        command += " -H 'Authorization: Bearer KEY'"
    return f"{command} -d {shlex.quote(json.dumps(body | {'max_tokens': 100}))}"


def _chat_command(server: ServerInfo, ports: PortConfig) -> str:
    command = "baton chat"
    if server.grpc_address != LOCAL_ROUTER:
        command += f" --router {server.grpc_address}"
    if ports.ssl_cert_reqs == ssl.CERT_REQUIRED:
        command += " --router-certfile CERT --router-keyfile CERT_KEY"
    elif ports.ssl_certfile:
        command += " --router-tls"
    if server.needs_key:
        command += " --api-key KEY"
    return command
