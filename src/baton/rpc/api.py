"""The public API as Python sees it, whether the router is in this process or across the network."""

from collections.abc import AsyncGenerator
from typing import Protocol

import grpc

from baton.rpc.status import to_request_error
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceStub


class Api(Protocol):
    """Failures are RequestErrors. Closing a stream cancels its work."""

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse: ...

    def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]: ...

    async def model_info(self) -> pb.GetModelInfoResponse: ...


class RemoteApi:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = InferenceServiceStub(channel)

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        try:
            response: pb.GenerateResponse = await self._stub.Generate(request)
        except grpc.aio.AioRpcError as error:
            raise to_request_error(error) from error
        return response

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = self._stub.GenerateStream(request)
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            raise to_request_error(error) from error
        finally:
            call.cancel()

    async def model_info(self) -> pb.GetModelInfoResponse:
        try:
            info: pb.GetModelInfoResponse = await self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=5)
        except grpc.aio.AioRpcError as error:
            raise to_request_error(error) from error
        return info
