"""The interface of a server under load, and its implementation for Baton's gRPC API."""

import contextlib
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from google.protobuf.json_format import ParseDict, ParseError

from baton.core.errors import RequestError, StartupError, first_line
from baton.rpc.api import RemoteApi
from baton.v1 import inference_pb2 as pb


class Failure(Exception):
    """One request's failure, which is counted by `kind`. The texts may come from a server, so they are escaped."""

    def __init__(self, kind: str, message: str) -> None:
        self.kind = printable(kind[:60])
        self.message = printable(" ".join(message.split())[:300])
        super().__init__(f"{self.kind}: {self.message}")


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


@dataclass(frozen=True, slots=True)
class Tokens:
    """A message that brought some of the answer."""

    count: int | None = None  # if the server says


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int | None = None
    answer_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True)
class RequestOptions:
    """What all requests have in common. Fields are named for their flags."""

    model_name: str | None = None
    chat: bool = False
    ignore_eos: bool = True
    extra_body: Mapping[str, Any] = field(default_factory=dict)


class Target(Protocol):
    """A server under load. Its methods raise only `Failure`."""

    address: str

    async def find_model(self) -> str:
        """Returns the model name that requests will give. It must be called first."""

    def ask(self, prompt: str, answer_tokens: int) -> AsyncGenerator[Tokens | Usage, None]: ...

    async def aclose(self) -> None: ...


class GrpcTarget:
    def __init__(self, address: str, api: RemoteApi, options: RequestOptions) -> None:
        self.address = f"grpc://{address}"
        self._api = api
        self._chat = options.chat
        self._shared = pb.GenerateRequest(
            model=options.model_name, sampling={"temperature": 0}, stopping={"ignore_eos": options.ignore_eos}
        )
        try:
            ParseDict(dict(options.extra_body), self._shared)
        except ParseError as error:
            raise StartupError(f"--extra-body is not part of a GenerateRequest: {first_line(error)}") from error

    async def find_model(self) -> str:
        try:
            return self._shared.model or (await self._api.model_info()).model
        except RequestError as error:
            raise _failure(error) from error

    async def ask(self, prompt: str, answer_tokens: int) -> AsyncGenerator[Tokens | Usage, None]:
        form: dict[str, Any] = {"chat": {"messages": [{"role": "user", "content": prompt}]}}
        request = pb.GenerateRequest(**form if self._chat else {"text": prompt}, stopping={"max_tokens": answer_tokens})
        request.MergeFrom(self._shared)
        try:
            async with contextlib.aclosing(self._api.generate_stream(request)) as stream:
                async for piece in stream:
                    if count := sum(len(choice.token_ids) for choice in piece.choices):
                        yield Tokens(count)
                    if piece.HasField("usage"):
                        yield Usage(piece.usage.prompt_tokens, piece.usage.completion_tokens, piece.usage.cached_tokens)
        except RequestError as error:
            raise _failure(error) from error

    async def aclose(self) -> None:
        await self._api.aclose()


def _failure(error: RequestError) -> Failure:
    return Failure((error.reason or error.code.name).lower(), error.message)
