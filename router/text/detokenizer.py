"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Container

from baton.models.vocabulary import Vocabulary


class Detokenizer:
    """Holds a character back until its last byte has come, so the pieces add up to the whole."""

    def __init__(self, vocabulary: Vocabulary, skipped: Container[int], opens_text: bool) -> None:
        """With `opens_text`, the tokens begin a new text, so SentencePiece's space before the first one is dropped."""
        self._bytes_of = vocabulary.opening_bytes_of if opens_text else vocabulary.bytes_of
        self._vocabulary = vocabulary
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        token_bytes = self._bytes_of(token_id)
        self._bytes_of = self._vocabulary.bytes_of
        return self._decoder.decode(token_bytes)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
