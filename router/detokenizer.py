"""Turns generated tokens into text as they come."""

import codecs

from baton.router.vocabulary import Vocabulary


class Detokenizer:
    """Holds a character back until its last byte has come, so the pieces add up to the whole."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        return "" if token_id in self._vocabulary.special else self._decoder.decode(self._vocabulary.bytes_of(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
