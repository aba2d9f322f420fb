"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Container

from baton.models.vocabulary import Vocabulary


class Detokenizer:
    """Holds a character back until its last byte has come, so the pieces add up to the whole."""

    def __init__(self, vocabulary: Vocabulary, skipped: Container[int], opens_text: bool) -> None:
        """`opens_text` if the tokens begin a text of their own, rather than continue the prompt's."""
        self._spell = vocabulary.opening_bytes_of if opens_text else vocabulary.bytes_of
        self._vocabulary = vocabulary
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        spelled, self._spell = self._spell(token_id), self._vocabulary.bytes_of
        return self._decoder.decode(spelled)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
