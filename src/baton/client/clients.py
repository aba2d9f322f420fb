"""The blocking and the asyncio client. Both return the messages of inference.proto, and raise RequestError."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import Self, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from baton.client.requests import Options, Prompt, build_request
from baton.rpc.api import RemoteApi, calling
from baton.rpc.channels import CHANNEL_OPTIONS, open_channel
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub

T = TypeVar("T")

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """`target` is a router's address, or a channel of your own. `timeout_s` bounds each call."""

    def __init__(self, target: str | grpc.Channel = DEFAULT_ADDRESS, timeout_s: float | None = None) -> None:
        self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS) if isinstance(target, str) else target
        self._stub = InferenceServiceStub(self._channel)
        self._timeout_s = timeout_s

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateResponse:
        return self._call(self._stub.Generate, build_request(prompt, **options), pb.GenerateResponse)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[pb.GenerateResponse, None, None]:
        """Closing the stream, or dropping it, cancels the work."""
        with calling(request := build_request(prompt, **options)):
            call = self._stub.GenerateStream(request, timeout=self._timeout_s)
            try:
                yield from call
            finally:
                call.cancel()

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        request = _to_tokenize(build_request(prompt, **options))
        return list(self._call(self._stub.Tokenize, request, pb.TokenizeResponse).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._call(self._stub.Detokenize, pb.DetokenizeRequest(token_ids=token_ids), pb.DetokenizeResponse).text

    def model_info(self) -> pb.GetModelInfoResponse:
        return self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), pb.GetModelInfoResponse)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., T], request: Message, _answer: type[T]) -> T:
        with calling(request):
            return method(request, timeout=self._timeout_s)


class AsyncClient:
    """As `Client`. Make it within the event loop that will use it."""

    def __init__(self, target: str | grpc.aio.Channel = DEFAULT_ADDRESS, timeout_s: float | None = None) -> None:
        self._channel = open_channel(target) if isinstance(target, str) else target
        self._api = RemoteApi(self._channel, timeout_s)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateResponse:
        return await self._api.generate(build_request(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._api.generate_stream(build_request(prompt, **options))

    async def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        return list((await self._api.tokenize(_to_tokenize(build_request(prompt, **options)))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return (await self._api.detokenize(pb.DetokenizeRequest(token_ids=token_ids))).text

    async def model_info(self) -> pb.GetModelInfoResponse:
        return await self._api.model_info()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _to_tokenize(request: pb.GenerateRequest) -> pb.TokenizeRequest:
    shared = pb.TokenizeRequest.DESCRIPTOR.fields_by_name
    return pb.TokenizeRequest(**{field.name: value for field, value in request.ListFields() if field.name in shared})
