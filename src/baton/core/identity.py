"""What a worker serves, as far as its peers need to know."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.core.errors import Code, RequestError, invalid


@dataclass(frozen=True)
class ModelIdentity:
    fingerprint: str  # a hash of the weights, architecture, dtypes and block size; KV moves only where it is equal
    vocabulary_digest: str
    numerics: str  # the back end and its version
    exact: bool  # whether its kernels keep the exactness promise
    vocab_size: int
    max_model_len: int
    max_lora_rank: int = 0  # 0 if the worker serves no adapters

    def check_ids(self, field: str, token_ids: Iterable[int]) -> None:
        largest = max(token_ids, default=0)
        if largest >= self.vocab_size:
            raise invalid(field, f"holds the token id {largest}, but ids end at {self.vocab_size - 1}")

    def check_fits(self, tokens: Sequence[int], max_tokens: int) -> None:
        """Refuses a sequence that would take a kernel outside its buffers."""
        if not tokens:
            raise invalid("prompt", "must hold at least one token")
        self.check_ids("prompt", tokens)
        if len(tokens) + max_tokens > self.max_model_len:
            raise self.too_long(f"the prompt has {len(tokens)} and the answer needs room for {max_tokens}")

    def too_long(self, detail: str) -> RequestError:
        # Clients match these opening words, which are OpenAI's.
        message = f"This model's maximum context length is {self.max_model_len} tokens, but {detail}."
        return RequestError(Code.INVALID_ARGUMENT, message, "prompt", "CONTEXT_LENGTH_EXCEEDED")
