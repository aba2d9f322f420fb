"""Tells llguidance the bytes of each token, so that a grammar is matched against just the text that the client gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llguidance import LLTokenizer

Encode = Callable[[str], list[int]]

# Put before a text, it takes the space that SentencePiece would join to the first word.
_LEAD = "\0"


@dataclass(frozen=True)
class Tokens:
    spellings: Sequence[bytes]  # by id; empty for an id that only pads the embedding table
    special: frozenset[int]  # never text. Other added tokens are
    eos: Sequence[int]


def build_trie(tokens: Tokens, encode: Encode = lambda text: []) -> LLTokenizer:
    """Text that a grammar forces is divided as `encode` would divide it, as the model is used to."""
    return LLTokenizer(_Tokenizer(tokens, encode), eos_token=list(tokens.eos))  # type: ignore[arg-type]


class _Tokenizer:
    """Has the attributes of llguidance's TokenizerWrapper."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, tokens: Tokens, encode: Encode) -> None:
        never_text = tokens.special.union(tokens.eos)
        self.eos_token_id = tokens.eos[0]
        self.special_token_ids = list(never_text)
        self.tokens = tokens.spellings
        self._encode = encode
        self._texts = [b"" if token in never_text else spelled for token, spelled in enumerate(tokens.spellings)]
        self._by_text = {text: token for token, text in enumerate(self._texts)}
        self._longest = max(map(len, self._texts))

    def __call__(self, text: str) -> list[int]:
        """Tokens for exactly this text. An encoder may normalize it, or find special tokens in it."""
        rest, tokens = self._matching_end(text, self._encode(text))
        if rest:
            rest, tokens = self._matching_end(text, self._encode(_LEAD + text))
        return self._longest_first(rest) + tokens

    def _matching_end(self, text: str, tokens: list[int]) -> tuple[bytes, list[int]]:
        """The last tokens, as far back as they spell the text, and the bytes that come before them."""
        rest, first = text.encode(), len(tokens)
        while first and (spelled := self._texts[tokens[first - 1]]) and rest.endswith(spelled):
            rest, first = rest.removesuffix(spelled), first - 1
        return rest, tokens[first:]

    def _longest_first(self, text: bytes) -> list[int]:
        found, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            end = next((end for end in ends if text[start:end] in self._by_text), None)
            if end is None:  # the vocabulary lacks this byte
                break
            found.append(self._by_text[text[start:end]])
            start = end
        return found
