"""Python clients for Baton's gRPC API. They need only the base install.

with Client() as baton:
    for piece in baton.stream([{"role": "user", "content": "Hi"}], max_tokens=50):
        for choice in piece.choices:
            print(choice.text, end="")
"""

from baton.client.clients import AsyncClient, Client
from baton.client.requests import Options, Prompt, build_request
from baton.core.errors import Code, RequestError
from baton.rpc.tls import Tls
from baton.rpc.whole_response import Whole

__all__ = ["AsyncClient", "Client", "Code", "Options", "Prompt", "RequestError", "Tls", "Whole", "build_request"]
