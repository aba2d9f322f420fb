"""Both clients resume a broken stream on the next router."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton.client import AsyncClient, Client, Code, RequestError
from baton.v1 import inference_pb2 as pb
from baton.v1 import inference_pb2_grpc


class BreakingRouter(inference_pb2_grpc.InferenceServiceServicer):
    """Sends a heartbeat and the answer's next token, and then fails, even after the last."""

    def GenerateStream(self, request, context):
        if request.text == "refuse":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "refused")
        sent = len(request.resume.choices[0].ids)
        yield pb.GenerateResponse()
        yield pb.GenerateResponse(request_id="r", choices=[{"token_ids": [sent]}], routes=[{}] if sent == 2 else [])
        context.abort(grpc.StatusCode.UNAVAILABLE, "gone")


@pytest.fixture(scope="module")
def routers():
    server = grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(BreakingRouter(), server)
    ports = [server.add_insecure_port("127.0.0.1:0") for _ in range(2)]
    server.start()
    yield ",".join(f"127.0.0.1:{port}" for port in ports)
    server.stop(0)


def read_blocking(routers, prompt):
    with Client(routers) as client:
        return list(client.stream(prompt))


def read_async(routers, prompt):
    async def read():
        async with AsyncClient(routers) as client:
            return [piece async for piece in client.stream(prompt)]

    return asyncio.run(read())


@pytest.mark.parametrize("read", [read_blocking, read_async])
def test_broken_streams_read_as_one(routers, read):
    pieces = read(routers, "Hi")
    assert [(piece.request_id, *piece.choices[0].token_ids) for piece in pieces] == [("r", 0), ("", 1), ("", 2)]


@pytest.mark.parametrize("read", [read_blocking, read_async])
def test_a_refusal_is_raised(routers, read):
    with pytest.raises(RequestError, match="refused") as refusal:
        read(routers, "refuse")
    assert refusal.value.code is Code.INVALID_ARGUMENT and isinstance(refusal.value.__cause__, grpc.RpcError)
