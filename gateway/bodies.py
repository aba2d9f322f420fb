"""OpenAI's request bodies, and the gRPC requests that they mean."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from baton.core.errors import invalid
from baton.v1 import inference_pb2 as pb

Count = Annotated[int, Field(ge=0, lt=2**31)]

# Options that would change the answer and that Baton lacks, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "stop": ("", []),
    "stop_token_ids": ([],),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "prompt_logprobs": (),
    "use_beam_search": (False,),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}


class Body(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    ignore_eos: bool = False
    return_route: bool = Field(False, description="Adds `route`: which workers served the request, and how.")

    def _request(self, max_tokens: int | None, logprobs: int | None) -> pb.GenerateRequest:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise invalid(name, "is not supported")
        return pb.GenerateRequest(
            model=self.model,
            sampling=pb.Sampling(
                temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p, seed=self.seed
            ),
            stopping=pb.Stopping(max_tokens=max_tokens, ignore_eos=self.ignore_eos),
            output=pb.Output(logprobs=logprobs),
        )


class CompletionBody(GenerationBody):
    prompt: str | list[Count] | list[str] | list[list[Count]]
    max_tokens: Count = 16
    logprobs: Count | None = None

    def to_request(self) -> pb.GenerateRequest:
        request = self._request(self.max_tokens, self.logprobs)
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise invalid("prompt", "must be one prompt; several in one request are not supported")
            prompt = prompt[0]
        request.MergeFrom(
            pb.GenerateRequest(text=prompt) if isinstance(prompt, str) else pb.GenerateRequest(tokens={"ids": prompt})
        )
        return request


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: str
    content: str | list[TextPart] = ""

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatBody(GenerationBody):
    messages: list[Message]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def to_request(self) -> pb.GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        request = self._request(max_tokens, self.top_logprobs if self.logprobs else None)
        messages = [pb.ChatMessage(role=message.role, content=message.text()) for message in self.messages]
        request.chat.CopyFrom(pb.Chat(messages=messages))
        return request
