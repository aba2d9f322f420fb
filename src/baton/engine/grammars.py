"""Compiles grammars with llguidance, and follows a sequence through one."""

import copy
import functools
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerFast

from baton.core.errors import RequestError, invalid
from baton.engine.grammar_sandbox import Trial, Verdict, compile_grammar
from baton.engine.token_trie import Tokens, build_trie
from baton.models.vocabulary import Vocabulary

_CACHED_GRAMMARS = 128
_QUICK_COMPILE_S = 0.05
_TOKENS_PER_REFUEL = 128  # only a mask renews the work that llguidance allows its lexer, so a replay computes a few
# Masks are computed between steps, so slow ones delay every stream. A sequence may use this much for each on average,
# and save up to the second figure. JSON's take well under a millisecond.
_MASK_CPU_S, _SAVED_CPU_S = 0.02, 0.5


class Matcher:
    """See `Grammar`.

    llguidance builds its lexer as it goes, within limits, and a lexer that has passed one stays broken. Its copies of a
    matcher share the lexer, even "deep" ones. So each sequence compiles its own, and shares it with its forks alone.
    """

    def __init__(self, trie: LLTokenizer, verdict: Verdict, generated: Sequence[int]) -> None:
        self._trie = trie
        self._verdict = verdict
        self._tokens = list(generated)
        self._saved_s = _SAVED_CPU_S
        self._state = self._replay()
        self._check()

    def mask(self) -> bytes:
        began = time.thread_time()
        mask = self._state.compute_bitmask()
        if self._renew():
            mask = self._state.compute_bitmask()
        self._check()
        self._saved_s = min(_SAVED_CPU_S, self._saved_s + _MASK_CPU_S) - (time.thread_time() - began)
        if self._saved_s < 0:
            raise _refusal(f"it takes more than the limit of {_MASK_CPU_S * 1000:g} ms a token; make it less ambiguous")
        return mask

    def advance(self, token: int) -> None:
        began = time.thread_time()
        self._tokens.append(token)
        self._state.consume_token(token)
        if self._renew():
            self._saved_s -= time.thread_time() - began
        self._check()

    def fork(self) -> "Matcher":
        fork = copy.copy(self)  # with its own savings, so that wrong guesses cannot get the sequence refused
        fork._state = self._state.deep_copy()
        fork._tokens = self._tokens.copy()
        return fork

    def _renew(self) -> bool:
        """Replaces a broken lexer. Earlier masks or wrong guesses may have filled it, where a new one has room."""
        is_broken = self._state.get_error().startswith("lexer error")
        if not is_broken or self._verdict.compile_s > self._saved_s:
            return False
        self._state = self._replay()
        return True

    def _replay(self) -> LLMatcher:
        state = compile_grammar(self._trie, self._verdict.grammar)
        for count, token in enumerate(self._tokens):
            if count % _TOKENS_PER_REFUEL == 0:
                state.compute_bitmask()
            state.consume_token(token)
        return state

    def _check(self) -> None:
        if self._state.is_error():
            raise _refusal(self._state.get_error())


class GrammarCompiler:
    """New grammars, and those that compile slowly, take turns on one thread. The others do not wait for them."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_tokens = sorted(token for token in eos_tokens if token < vocab_size)
        self._slow = ThreadPoolExecutor(1, "baton-grammars")
        self._quick = ThreadPoolExecutor(1, "baton-matchers")
        self._cache: dict[str, Verdict] = {}  # least recently used first
        self._cache_lock = threading.Lock()

    def start(self, grammar: str, generated: Sequence[int]) -> Future[Matcher]:
        """A matcher that is past the tokens `generated`. Cancelling the future saves work that has not begun."""
        verdict = self._recall(grammar)
        if verdict and verdict.compile_s < _QUICK_COMPILE_S:
            return self._quick.submit(self._follow, verdict, generated)
        return self._slow.submit(lambda: self._follow(self._recall(grammar) or self._judge(grammar), generated))

    def _follow(self, verdict: Verdict, generated: Sequence[int]) -> Matcher:
        if verdict.problem:
            raise _refusal(verdict.problem)
        return Matcher(self._trie, verdict, generated)

    def _recall(self, grammar: str) -> Verdict | None:
        with self._cache_lock:
            if verdict := self._cache.pop(grammar, None):
                self._cache[grammar] = verdict
            return verdict

    def _judge(self, grammar: str) -> Verdict:
        if not self._eos_tokens:
            return Verdict("this model has no end-of-sequence token to end it with")
        verdict = self._trial.judge(grammar)
        with self._cache_lock:
            self._cache[grammar] = verdict
            if len(self._cache) > _CACHED_GRAMMARS:
                del self._cache[next(iter(self._cache))]
        return verdict

    # Built on first use: each takes a fraction of a second, and memory.
    @functools.cached_property
    def _trial(self) -> Trial:
        return Trial(self._tokens)

    @functools.cached_property
    def _trie(self) -> LLTokenizer:
        backend = self._tokenizer.backend_tokenizer
        return build_trie(self._tokens, lambda text: backend.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        vocabulary = Vocabulary(self._tokenizer)
        size = max(self._vocab_size, len(self._tokenizer))
        return Tokens(list(map(vocabulary.bytes_of, range(size))), vocabulary.special, self._eos_tokens)


def _refusal(cause: str) -> RequestError:
    # llguidance's advice is about options that a request cannot set.
    cause = re.sub(r"<non-verbose/>|[;,] *increase limits\.\S+", "", " ".join(cause.split()))
    return invalid("grammar", f"cannot be enforced: {cause.strip()[:500]}")
