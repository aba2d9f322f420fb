"""What `baton serve` prints once it serves."""

import argparse
import json
import shlex
import ssl
from typing import TYPE_CHECKING, Any

from baton.rpc.config import LOCAL_ROUTER

if TYPE_CHECKING:
    from baton.router.text.model_text import ModelText


def welcome(args: argparse.Namespace, text: "ModelText", rest: str, grpc: str, needs_key: bool) -> str:
    """With commands that work as they are, once what is in capitals is filled in."""
    route, prompt = "completions", dict[str, Any](prompt="The sky is blue because")
    if text.chats:
        route, prompt = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    url = f"{'https' if args.ssl_certfile else 'http'}://{rest}/v1"
    curl, chat = f"curl {url}/{route}", "baton chat" + f" --router {grpc}" * (grpc != LOCAL_ROUTER)
    if args.ssl_cert_reqs == ssl.CERT_REQUIRED:
        curl, chat = f"{curl} --cert CERT --key CERT_KEY", f"{chat} --router-certfile CERT --router-keyfile CERT_KEY"
    elif args.ssl_certfile:
        chat += " --router-tls"
    if needs_key:
        curl, chat = f"{curl} -H 'Authorization: Bearer KEY'", f"{chat} --api-key KEY"
    lines = [f"{curl} -d {shlex.quote(json.dumps(prompt | {'max_tokens': 100}))}", *[chat] * bool(text.chats)]
    if args.ssl_certfile:
        lines.append(
            "# Use a host that the certificate names. A private authority needs --cacert, or --router-ca-certs."
        )
    tries = "".join(f"  {line}\n" for line in lines)
    return f"\nBaton is serving {text.names[0]}\n  REST  {url}\n  gRPC  {grpc}\n\nTry:\n{tries}"
