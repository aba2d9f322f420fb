"""The routes."""

import functools
import importlib.metadata
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from baton.core.errors import Code, RequestError
from baton.gateway.adapters import LoadAdapterBody, UnloadAdapterBody
from baton.gateway.bodies import Json, param_for
from baton.gateway.errors import in_our_names
from baton.gateway.exchange import ROUTES, Exchange
from baton.gateway.parsing import parse_body
from baton.gateway.reception import HttpMetrics, Reception
from baton.gateway.tokens import DetokenizeBody, TokenizeBody
from baton.gateway.transport import EventStream, LaterJson, error_response, json_response, read_body
from baton.rpc.api import Api
from baton.rpc.config import PortConfig
from baton.rpc.headers import REQUEST_ID
from baton.rpc.off_loop import run_off_loop
from baton.telemetry.exposition import CONTENT_TYPE, Exposition

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_BODIES: dict[str, type[BaseModel]] = {
    **{route: body for route, (body, _) in ROUTES.items()},
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
}
# By the first step of their paths, after any /v1.
_NOT_SERVED = {
    **dict.fromkeys(("embeddings", "pooling", "classify", "score", "rerank"), "embeddings or scores"),
    **dict.fromkeys(("images", "audio", "videos"), "images, audio or video"),
    **dict.fromkeys(("responses", "conversations"), "stored responses or conversations"),
    **dict.fromkeys(("batches", "files"), "stored batches or files (see `baton batch`)"),
}


class _App(FastAPI):
    def openapi(self) -> Json:
        """The routes read their own bodies, so FastAPI must be told what those are."""
        if not self.openapi_schema:
            models = [(body, "validation") for body in _BODIES.values()]
            references, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
            super().openapi()["components"] = {"schemas": schemas["$defs"]}
            for route, body in _BODIES.items():
                content = {"application/json": {"schema": references[body, "validation"]}}
                super().openapi()["paths"][route]["post"]["requestBody"] = {"required": True, "content": content}
        return super().openapi()


def create_app(api: Api, exposition: Exposition, config: PortConfig) -> FastAPI:
    version, docs = importlib.metadata.version("baton-llm"), not config.disable_fastapi_docs
    app = _App(
        title="Baton",
        version=version,
        openapi_url="/openapi.json" if docs else None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    app.state.draining = False
    for route in ROUTES:
        app.post(route, name=route.removeprefix("/v1/").replace("/", " "))(_generation(route, config))
    _add_tokenizer(app)
    _add_adapters(app)
    _add_information(app)
    _add_probes(app, api, exposition)
    _add_error_handlers(app)
    exposition.add(metrics := HttpMetrics())
    app.add_middleware(Reception, api=api, metrics=metrics)
    if origins := config.allowed_origins:  # outermost, so that a preflight needs no key and a page can read a refusal
        shown = [REQUEST_ID, "retry-after", "www-authenticate"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            expose_headers=shown,
        )
    return app


def _api(request: Request) -> Api:
    api: Api = request.state.api
    return api


def _generation(route: str, config: PortConfig) -> Handler:
    async def generate(request: Request) -> Response:
        api, exchange = _api(request), await read_body(request, functools.partial(Exchange, route))
        if exchange.body.stream:
            return EventStream(exchange.events(api), exchange.last_events, config.heartbeat_interval)
        return LaterJson(lambda: exchange.whole(api))

    return generate


def _add_tokenizer(app: FastAPI) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        wanted = await read_body(request, lambda data: parse_body(TokenizeBody, data).to_request())
        with in_our_names(param_for):
            response, info = await _api(request).tokenize(wanted), await _api(request).model_info()

        def describe() -> Response:
            spellings = list(response.token_strs) if wanted.return_token_strs else None
            counts = {"count": len(response.token_ids), "max_model_len": info.max_model_len}
            return json_response(counts | {"tokens": list(response.token_ids), "token_strs": spellings})

        return await run_off_loop(response.ByteSize(), describe)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        wanted = await read_body(request, lambda data: parse_body(DetokenizeBody, data).to_request())
        with in_our_names(param_for):
            response = await _api(request).detokenize(wanted)
        return json_response({"prompt": response.text})


def _add_adapters(app: FastAPI) -> None:
    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        wanted = await read_body(request, lambda data: parse_body(LoadAdapterBody, data).to_request())
        with in_our_names(param_for):
            await _api(request).load_adapter(wanted)
        return PlainTextResponse(f"Success: the adapter {wanted.name!r} is loaded.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        wanted = await read_body(request, lambda data: parse_body(UnloadAdapterBody, data).to_request())
        with in_our_names(param_for):
            await _api(request).unload_adapter(wanted)
        return PlainTextResponse(f"Success: the adapter {wanted.name!r} is unloaded.")


def _add_information(app: FastAPI) -> None:
    started = int(time.time())

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        info = await _api(request).model_info()
        shared = {"object": "model", "created": started, "owned_by": "baton", "max_model_len": info.max_model_len}
        # vLLM's `root` is a path on the server, which is none of a client's business.
        bases = [{"id": name, "root": info.model, "parent": None, **shared} for name in (info.model, *info.aliases)]
        adapters = [{"id": each.name, "root": each.name, "parent": info.model, **shared} for each in info.adapters]
        return {"object": "list", "data": [*bases, *adapters]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        for described in (await models(request))["data"]:
            if described["id"] == name:
                return dict(described)
        raise RequestError(Code.NOT_FOUND, f"The model {name[:200]!r} does not exist.", "model", "MODEL_NOT_FOUND")

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}


async def check_ready(app: FastAPI, api: Api) -> None:
    if app.state.draining:
        raise RequestError(Code.UNAVAILABLE, "the server is shutting down", reason="SHUTTING_DOWN")
    await api.check_ready()


def _add_probes(app: FastAPI, api: Api, exposition: Exposition) -> None:
    @app.get("/ping", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        await check_ready(app, api)
        return Response()

    @app.get("/live")
    async def live() -> Response:
        return Response()

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(exposition.page(public=True), media_type=CONTENT_TYPE)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> Response:
        path, message, reason = request.scope["path"][:200], error.detail, ""
        if error.status_code in (404, 405):
            message = f"There is no route for {request.method} {path}"
        if error.status_code == 404 and f"/v1{path}" in (*ROUTES, "/v1/models"):
            message += "; the base URL must end in /v1"
        elif error.status_code == 404 and (what := _NOT_SERVED.get(path.removeprefix("/v1").strip("/").split("/")[0])):
            message, reason = f"{message}: Baton generates text, and does not serve {what}", "NOT_SUPPORTED"
        response = error_response(RequestError(Code.INVALID_ARGUMENT, message, reason=reason), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)
