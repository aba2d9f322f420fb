"""gRPC responses as OpenAI's completions and chunks."""

import time
from collections.abc import Iterator
from typing import Any

from baton.gateway.bodies import GenerationBody
from baton.v1 import inference_pb2 as pb

Json = dict[str, Any]

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class Reply:
    """Formats the answer to one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody) -> None:
        self._body = body
        self._head: Json = {}

    def whole(self, response: pb.GenerateResponse) -> Json:
        choices = [self._choice(choice, streamed=False) for choice in response.choices]
        return (
            self._open(response, self.whole_object)
            | {"choices": choices, "usage": _usage(response.usage)}
            | self._route(response)
        )

    def chunks(self, response: pb.GenerateResponse) -> Iterator[Json]:
        self._head = self._head or self._open(response, self.chunk_object)
        for choice in response.choices:
            yield self._head | {"choices": [self._choice(choice, streamed=True)]} | self._route(response)
        if response.HasField("usage") and self._body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": _usage(response.usage)}

    def _open(self, response: pb.GenerateResponse, kind: str) -> Json:
        return {
            "id": self.id_prefix + response.request_id,
            "object": kind,
            "created": int(time.time()),
            "model": response.model,
        }

    def _route(self, response: pb.GenerateResponse) -> Json:
        if not (self._body.return_route and response.HasField("route")):
            return {}
        return {"route": {field.name: getattr(response.route, field.name) for field in pb.Route.DESCRIPTOR.fields}}

    def _choice(self, choice: pb.Choice, streamed: bool) -> Json:
        return {
            "index": choice.index,
            **self._content(choice, streamed),
            "logprobs": self._logprobs(choice) if choice.logprobs else None,
            "finish_reason": _FINISH_REASONS.get(choice.finish_reason),
        }

    def _content(self, choice: pb.Choice, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, choice: pb.Choice) -> Json:
        raise NotImplementedError


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    _offset = 0

    def _content(self, choice: pb.Choice, streamed: bool) -> Json:
        return {"text": choice.text}

    def _logprobs(self, choice: pb.Choice) -> Json:
        tokens, offsets = [_spell(entry.chosen) for entry in choice.logprobs], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [entry.chosen.logprob for entry in choice.logprobs],
            "top_logprobs": [
                {_spell(top): top.logprob for top in (*entry.top, entry.chosen)} for entry in choice.logprobs
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _began = False

    def _content(self, choice: pb.Choice, streamed: bool) -> Json:
        if not streamed:
            return {"message": {"role": "assistant", "content": choice.text, "refusal": None}}
        role, self._began = {} if self._began else {"role": "assistant"}, True
        return {"delta": role | {"content": choice.text}}

    def _logprobs(self, choice: pb.Choice) -> Json:
        def describe(logprob: pb.Logprob) -> Json:
            return {"token": _spell(logprob), "logprob": logprob.logprob, "bytes": list(logprob.token)}

        content = [
            describe(entry.chosen) | {"top_logprobs": list(map(describe, entry.top))} for entry in choice.logprobs
        ]
        return {"content": content, "refusal": None}


def _spell(logprob: pb.Logprob) -> str:
    """Part of a character is written as OpenAI writes it, which keeps different tokens' names apart."""
    try:
        return logprob.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.token)


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
