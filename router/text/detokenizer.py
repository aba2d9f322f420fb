"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Container

from baton.models.vocabulary import Vocabulary


class Detokenizer:
    """Holds a character back until its last byte has come, so the pieces add up to the whole."""

    def __init__(self, vocabulary: Vocabulary, skipped: Container[int], strip_leading_space: bool) -> None:
        """`strip_leading_space` drops the space that SentencePiece puts before the first word of a new text."""
        self._bytes_of = vocabulary.bytes_at_start_of_text if strip_leading_space else vocabulary.bytes_of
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
