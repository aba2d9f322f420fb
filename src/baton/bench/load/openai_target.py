"""Any server of OpenAI's completions or chat API as a target."""

import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from baton.bench.load.targets import Failure, RequestOptions, Tokens, Usage
from baton.core.errors import first_line

_BUFFER_BYTES = 1 << 20  # a line may be twice as long
_CHAT_TEXTS = ("content", "reasoning", "reasoning_content", "refusal", "tool_calls")


class OpenAiTarget:
    """`url` is the API's base, a bare host, or one of the two routes."""

    def __init__(self, url: str, asking: RequestOptions, key: str = "", tls: ssl.SSLContext | None = None) -> None:
        given = URL(url)
        path = given.path.rstrip("/")
        self._chat = asking.chat or path.endswith("/chat/completions")
        base = given.with_path(path.removesuffix("/chat/completions").removesuffix("/completions") or "/v1")
        route = base / ("chat/completions" if self._chat else "completions")
        self.address = str(route)  # without the query, which may hold a key
        self._route, self._models = route.with_query(given.query), (base / "models").with_query(given.query)
        self._asking, self._model, self._key = asking, asking.model_name, key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls or True, keepalive_timeout=2),  # before a server hangs up
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=_BUFFER_BYTES,
        )

    async def find_model(self) -> str:
        if not self._model:
            async with self._call("GET", self._models) as response:
                match _parse(await _start_of(response)):
                    case {"data": [{"id": str(name)}, *_]}:
                        self._model = name
                    case _:
                        raise Failure("malformed", "its /models lists no model; give --model-name")
        return self._model

    async def ask(self, prompt: str, answer_tokens: int) -> AsyncGenerator[Tokens | Usage, None]:
        async with self._call("POST", self._route, self._body(prompt, answer_tokens)) as response:
            if response.content_type == "application/json":
                raise Failure("not streamed", self._complaint(await _start_of(response))[1])
            finished = False
            async for line in response.content:
                name, _, data = line.partition(b":")
                if name != b"data" or not (data := data.strip()):
                    continue
                if data == b"[DONE]":
                    finished = True
                    continue  # to the body's end, which frees the connection for another request
                if not isinstance(chunk := _parse(data), dict):
                    raise Failure("malformed", f"an event is not a JSON object: {self._complaint(data)[1]}")
                if chunk.get("error") or chunk.get("object") == "error":
                    code, message = self._complaint(data)
                    raise Failure(f"stream error {code}".strip(), message)
                match chunk.get("choices"):
                    case [{"finish_reason": "abort" | "error" as reason}, *_]:
                        raise Failure("cut short", f"the answer's finish_reason is {reason}")
                    case [dict(choice), *_]:
                        finished = finished or bool(choice.get("finish_reason"))
                        if tokens := _tokens_in(choice):
                            yield tokens
                if isinstance(usage := chunk.get("usage"), dict):
                    cached = _count(usage.get("prompt_tokens_details"), "cached_tokens")
                    yield Usage(_count(usage, "prompt_tokens"), _count(usage, "completion_tokens"), cached)
            if not finished:
                raise Failure("cut short", "the stream ended with neither a finish_reason nor [DONE]")

    async def aclose(self) -> None:
        await self._session.close()

    def _body(self, prompt: str, answer_tokens: int) -> dict[str, Any]:
        body = {
            "model": self._model,
            **({"messages": [{"role": "user", "content": prompt}]} if self._chat else {"prompt": prompt}),
            "max_tokens": answer_tokens,
            "temperature": 0,
            "ignore_eos": self._asking.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._asking.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}

    @contextlib.asynccontextmanager
    async def _call(self, method: str, url: URL, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    code, message = self._complaint(await _start_of(response))
                    raise Failure(f"HTTP {response.status} {code}".strip(), message or response.reason or "")
                yield response
        except aiohttp.ClientSSLError as error:
            raise Failure("TLS", first_line(error.__cause__ or error)) from error
        except aiohttp.ClientConnectorError as error:
            raise Failure("unreachable", first_line(error.os_error)) from error
        except (aiohttp.ClientResponseError, HttpProcessingError) as error:
            raise Failure("malformed", first_line(Exception(error.message))) from error
        except (aiohttp.ClientError, OSError) as error:
            raise Failure("cut short", first_line(error)) from error

    def _complaint(self, body: bytes) -> tuple[str, str]:
        """An error's code and message. A server may quote the key, and reports are passed around."""
        code, message = None, body.decode(errors="replace")
        match _parse(body):
            case {"error": {"message": str(message)} as error} | ({"message": str(message)} as error):
                code = error.get("code")
            case {"error": str(message)} | {"detail": str(message)}:
                pass
        return code if isinstance(code, str) else "", message.replace(self._key, "***") if self._key else message


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while more := await response.content.read(8 * _BUFFER_BYTES - len(body)):
        body += more
    return body


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _tokens_in(choice: dict[str, Any]) -> Tokens | None:
    """A choice with only a role, or nothing, may be sent long before the first token."""
    if isinstance(ids := choice.get("token_ids"), list) and ids:
        return Tokens(len(ids))
    delta = choice.get("delta")
    return Tokens() if choice.get("text") or (isinstance(delta, dict) and any(map(delta.get, _CHAT_TEXTS))) else None


def _count(counts: Any, name: str) -> int | None:
    count = counts.get(name) if isinstance(counts, dict) else None
    return count if type(count) is int and 0 <= count < 1 << 32 else None
