"""Finds stop strings in text as it comes."""

from collections.abc import Sequence

from baton.router.text.cursor import possible_start


class StopStrings:
    """The match is the one that is completed first, so how the text was cut into tokens does not matter."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.matched: str | None = None
        self.held = ""  # what may be the beginning of a stop string
        self._stops = stops
        self._include = include

    def add(self, piece: str, may_stop: bool = True) -> str:
        """Returns the text that is now sure to be part of the answer."""
        if not self._stops:
            return piece
        text = self.held + piece
        found = []
        if may_stop:
            for stop in self._stops:
                # A match must end in the new piece. One within the held text came while stopping was not allowed.
                start = text.find(stop, max(0, len(self.held) - len(stop) + 1))
                if start >= 0:
                    found.append((start + len(stop), start, stop))
        if found:
            end, start, self.matched = min(found)
            self.held = ""
            return text[: end if self._include else start]
        partial_stop_at = possible_start(text, self._stops)
        self.held = text[partial_stop_at:]
        return text[:partial_stop_at]
