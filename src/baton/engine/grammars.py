"""Compiles grammars with llguidance, and follows a sequence through one."""

import functools
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from transformers import PreTrainedTokenizerFast

from baton.core.errors import RequestError, invalid

_CACHED_GRAMMARS = 128


class Matcher:
    """See `Grammar`."""

    def __init__(self, state: LLMatcher) -> None:
        self._state = state

    def mask(self) -> bytes:
        mask = self._state.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._state.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._state.is_error():
            raise _refusal(self._state.get_error())


class Grammars:
    """Compiling is slow and releases the GIL, so `start` belongs on a thread that nothing else waits for."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_tokens = sorted(token for token in eos_tokens if token < vocab_size)
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: str, generated: Sequence[int]) -> Matcher:
        matcher = Matcher(self._compiled(grammar).deep_copy())
        for token in generated:
            matcher.advance(token)
        return matcher

    @functools.cached_property
    def _trie(self) -> LLTokenizer:
        """Built on first use: it takes a fraction of a second, and memory."""
        if not self._eos_tokens:
            raise _refusal("this model has no end-of-sequence token to end it with")
        size = max(self._vocab_size, len(self._tokenizer))
        try:
            return LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=self._eos_tokens)
        except ValueError as error:
            raise _refusal(f"llguidance cannot read this model's tokenizer: {error}") from error

    def _compile(self, grammar: str) -> LLMatcher:
        state = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        Matcher(state).mask()  # some faults show only now
        return state


def _refusal(cause: str) -> RequestError:
    return invalid("grammar", f"cannot be enforced: {' '.join(cause.split())[:500]}")
