"""The routes."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from baton.core.errors import Code, RequestError
from baton.gateway.bodies import ChatBody, CompletionBody
from baton.gateway.errors import error_response
from baton.gateway.replies import ChatReply, CompletionReply, Json, Reply
from baton.gateway.transport import EventStream, LaterJson, read_body
from baton.rpc.api import Api


def create_app(api: Api) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    started = int(time.time())

    def answer(body: CompletionBody | ChatBody, reply: Reply) -> Response:
        request = body.to_request()

        async def whole() -> Json:
            return reply.whole(await api.generate(request))

        async def chunks() -> AsyncGenerator[list[Json], None]:
            async with aclosing(api.generate_stream(request)) as responses:
                async for response in responses:
                    yield list(reply.chunks(response))

        return EventStream(chunks()) if body.stream else LaterJson(whole)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return answer(body, CompletionReply(body))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return answer(body, ChatReply(body))

    @app.get("/v1/models")
    async def models() -> Json:
        info = await api.model_info()
        model = {"id": info.model, "object": "model", "created": started, "owned_by": "baton"}
        return {"object": "list", "data": [model | {"max_model_len": info.max_model_len}]}

    @app.get("/health")
    async def health() -> Response:
        await api.model_info()
        return Response()

    @app.exception_handler(RequestError)
    async def refused(_request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misdirected(_request: Request, error: HTTPException) -> Response:
        return error_response(RequestError(Code.INVALID_ARGUMENT, error.detail), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    return app
