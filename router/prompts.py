"""Turns text and conversations into token ids."""

import asyncio

import jinja2
from transformers import PreTrainedTokenizerFast

from baton.core.errors import first_line, invalid
from baton.core.identity import ModelIdentity
from baton.v1 import inference_pb2 as pb

# Below this many characters, tokenizing costs less than handing the work to a thread.
_INLINE_CHARACTERS = 1000


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, longest_token_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._longest_token_bytes = longest_token_bytes
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()  # a tokenizer.json may carry these from training
        self._backend.no_padding()

    async def encode(
        self, request: pb.GenerateRequest | pb.TokenizeRequest, must_fit: ModelIdentity | None
    ) -> list[int]:
        match request.WhichOneof("prompt"):
            case "tokens" if isinstance(request, pb.GenerateRequest):
                return list(request.tokens.ids)
            case "text":
                text, add_special_tokens = request.text, True
            case "chat":  # a template writes its own special tokens
                text, add_special_tokens = await asyncio.to_thread(self._render, request.chat), False
            case _:
                raise invalid("prompt", "is missing: set text, tokens or chat")
        if must_fit and len(text) > must_fit.max_model_len * self._longest_token_bytes:
            raise must_fit.too_long(f"the prompt has {len(text)} characters")

        def tokenize() -> list[int]:  # the batch call is the one that releases the GIL
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

        return tokenize() if len(text) < _INLINE_CHARACTERS else await asyncio.to_thread(tokenize)

    def _render(self, chat: pb.Chat) -> str:
        if not self._tokenizer.chat_template:
            raise invalid("chat", "cannot be used: this model has no chat template, so send it plain text")
        if not chat.messages or not all(message.role for message in chat.messages):
            raise invalid("chat.messages", "must hold at least one message, each with a role")
        messages = [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content}
            for message in chat.messages
        ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise invalid("chat.messages", f"are refused by the chat template: {first_line(error)}") from error
