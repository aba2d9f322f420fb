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

    def __init__(self, url: str, options: RequestOptions, key: str = "", tls: ssl.SSLContext | None = None) -> None:
        given = URL(url)
        path = given.path.rstrip("/")
        self._chat = options.chat or path.endswith("/chat/completions")
        base = given.with_path(path.removesuffix("/chat/completions").removesuffix("/completions") or "/v1")
        route = base / ("chat/completions" if self._chat else "completions")
        self.address = str(route)  # without the query, which may hold a key
        self._route = route.with_query(given.query)
        self._models = (base / "models").with_query(given.query)
        self._options = options
        self._model = options.model_name
        self._key = key
        self._session = aiohttp.ClientSession(
            # Idle connections are closed early, before a server would close one under a new request.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls or True, keepalive_timeout=2),
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=_BUFFER_BYTES,
        )

    async def find_model(self) -> str:
        if not self._model:
            async with self._call("GET", self._models) as response:
                match _parse(await _read_capped(response)):
                    case {"data": [{"id": str(name)}, *_]}:
                        self._model = name
                    case _:
                        raise Failure("malformed", "its /models lists no model; give --model-name")
        return self._model

    async def ask(self, prompt: str, answer_tokens: int) -> AsyncGenerator[Tokens | Usage, None]:
        async with self._call("POST", self._route, self._body(prompt, answer_tokens)) as response:
            if response.content_type == "application/json":
                raise Failure("not streamed", self._read_error(await _read_capped(response))[1])
            finished = False
            async for line in response.content:
                name, _, data = line.partition(b":")
                data = data.strip()
                if name != b"data" or not data:
                    continue
                if data == b"[DONE]":
                    finished = True
                    continue  # reading to the body's end frees the connection for another request
                chunk = _parse(data)
                if not isinstance(chunk, dict):
                    raise Failure("malformed", f"an event is not a JSON object: {self._read_error(data)[1]}")
                if chunk.get("error") or chunk.get("object") == "error":
                    code, message = self._read_error(data)
                    raise Failure(f"stream error {code}".strip(), message)
                match chunk.get("choices"):
                    case [{"finish_reason": "abort" | "error" as reason}, *_]:
                        raise Failure("cut short", f"the answer's finish_reason is {reason}")
                    case [dict(choice), *_]:
                        finished = finished or bool(choice.get("finish_reason"))
                        if tokens := _tokens_in(choice):
                            yield tokens
                usage = chunk.get("usage")
                if isinstance(usage, dict):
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
            "ignore_eos": self._options.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._options.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}

    @contextlib.asynccontextmanager
    async def _call(self, method: str, url: URL, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    code, message = self._read_error(await _read_capped(response))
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

    def _read_error(self, body: bytes) -> tuple[str, str]:
        """Returns an error's code and message. The key is masked, since a server may quote it in a shared report."""
        code = None
        message = body.decode(errors="replace")
        match _parse(body):
            case {"error": {"message": str(message)} as error} | ({"message": str(message)} as error):
                code = error.get("code")
            case {"error": str(message)} | {"detail": str(message)}:
                pass
        if self._key:
            message = message.replace(self._key, "***")
        return (code if isinstance(code, str) else ""), message


async def _read_capped(response: aiohttp.ClientResponse) -> bytes:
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
    """Returns None for a choice that is empty or has only a role, which may come long before the first token."""
    token_ids = choice.get("token_ids")
    if isinstance(token_ids, list) and token_ids:
        return Tokens(len(token_ids))
    delta = choice.get("delta")
    has_chat_text = isinstance(delta, dict) and any(map(delta.get, _CHAT_TEXTS))
    return Tokens() if choice.get("text") or has_chat_text else None


def _count(counts: Any, name: str) -> int | None:
    count = counts.get(name) if isinstance(counts, dict) else None
    return count if type(count) is int and 0 <= count < 1 << 32 else None
