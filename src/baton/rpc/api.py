"""The public API as Python sees it, whether the router is in this process or across the network."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from baton.core.errors import check_size
from baton.rpc.channels import MAX_REQUEST_BYTES
from baton.rpc.status import to_request_error
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub

T = TypeVar("T")


class Api(Protocol):
    """Failures are RequestErrors. Closing a stream cancels its work."""

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse: ...

    def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]: ...

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse: ...

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse: ...

    async def model_info(self) -> pb.GetModelInfoResponse: ...


@contextmanager
def calling(request: Message) -> Iterator[None]:
    """Turns a call's failure into a RequestError."""
    # gRPC would call a message that is too large RESOURCE_EXHAUSTED, which invites a retry.
    check_size("request", request.ByteSize(), MAX_REQUEST_BYTES, "bytes")
    try:
        yield
    except grpc.RpcError as error:
        raise to_request_error(error) from error


class RemoteApi:
    def __init__(self, channel: grpc.aio.Channel, timeout_s: float | None = None) -> None:
        self._stub = InferenceServiceStub(channel)
        self._timeout_s = timeout_s

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        return await self._call(self._stub.Generate, request, pb.GenerateResponse)

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        with calling(request):
            call = self._stub.GenerateStream(request, timeout=self._timeout_s)
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return await self._call(self._stub.Tokenize, request, pb.TokenizeResponse)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        return await self._call(self._stub.Detokenize, request, pb.DetokenizeResponse)

    async def model_info(self) -> pb.GetModelInfoResponse:
        """It answers health checks, so it never waits for long."""
        return await self._call(
            self._stub.GetModelInfo, pb.GetModelInfoRequest(), pb.GetModelInfoResponse, default_timeout_s=5
        )

    async def _call(
        self,
        method: Callable[..., Awaitable[T]],
        request: Message,
        _answer: type[T],
        default_timeout_s: float | None = None,
    ) -> T:
        with calling(request):
            return await method(request, timeout=self._timeout_s or default_timeout_s)
