"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Container

from baton.router.vocabulary import Vocabulary


class Detokenizer:
    """Holds a character back until its last byte has come, so the pieces add up to the whole."""

    def __init__(self, vocabulary: Vocabulary, skipped: Container[int]) -> None:
        self._vocabulary = vocabulary
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        return "" if token_id in self._skipped else self._decoder.decode(self._vocabulary.bytes_of(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
