"""One generation request, from its JSON to its answer's. Knows no HTTP, so that `baton batch` can use it too."""

import functools
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from baton.core.errors import RequestError
from baton.gateway.bodies import GenerationBody, Json
from baton.gateway.chat import ChatBody, ChatReply
from baton.gateway.completions import CompletionBody, CompletionReply
from baton.gateway.errors import in_our_names
from baton.gateway.parsing import parse_body
from baton.gateway.replies import Reply
from baton.gateway.response_events import ResponsesReply
from baton.gateway.responses import ResponsesBody
from baton.rpc.api import Api
from baton.rpc.off_loop import run_off_loop
from baton.v1 import inference_pb2 as pb

ROUTES: dict[str, tuple[type[GenerationBody], Callable[[Any], Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
}


class Exchange:
    def __init__(self, route: str, data: Any) -> None:
        model, reply = ROUTES[route]
        self.body = parse_body(model, data)
        self._request = self.body.to_request()
        self._reply = reply(self.body)
        self._echo_bytes: Counter[int] = Counter()  # by prompt
        self._begun: set[int] = set()

    async def whole(self, api: Api) -> Json:
        with in_our_names(self.body.param_for):
            response = await api.generate(self._request)
        return await run_off_loop(self._size(response), lambda: self._reply.whole(response))

    async def events(self, api: Api) -> AsyncGenerator[bytes, None]:
        with in_our_names(self.body.param_for):
            async with aclosing(api.generate_stream(self._request)) as pieces:
                async for piece in pieces:
                    yield await run_off_loop(self._size(piece), functools.partial(self._reply.events, piece))
        yield self._reply.last_events(None)

    def last_events(self, failure: RequestError) -> bytes:
        """For a stream that fails when it is too late for a status."""
        return self._reply.last_events(failure)

    def _size(self, response: pb.GenerateResponse) -> int:
        """Roughly. A prompt that is echoed is written out with the first piece of each of its choices."""
        for echo in response.prompts:
            self._echo_bytes[echo.index] += echo.ByteSize()
        fresh = {choice.index for choice in response.choices} - self._begun if self._echo_bytes else ()
        self._begun.update(fresh)
        return response.ByteSize() + sum(self._echo_bytes[index // (self._request.n or 1)] for index in fresh)
