"""Translates the bodies of /tokenize and /detokenize, which follow vLLM's."""

from baton.core.errors import invalid
from baton.gateway.openai.bodies import Body, Count, Items, if_set
from baton.gateway.openai.conversation import Conversation, Message
from baton.v1 import inference_pb2 as pb


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    messages: Items[Message] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_request(self) -> pb.TokenizeRequest:
        if (self.prompt is None) == (not self.messages):
            raise invalid("prompt", "or messages must be given, and not both")
        return pb.TokenizeRequest(
            model=self.model,
            text=self.prompt,
            chat=self.to_chat() if self.messages else None,
            return_token_strs=self.return_token_strs,
            **if_set(add_special_tokens=self.add_special_tokens),
        )


class DetokenizeBody(Body):
    model: str = ""
    tokens: Items[Count]

    def to_request(self) -> pb.DetokenizeRequest:
        return pb.DetokenizeRequest(model=self.model, token_ids=self.tokens)
