"""Reads text that is still arriving.

A reader is a generator that yields when it needs more. It is written as if all the text were there, so what it finds
cannot depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = " \t\r\n"


def possible_start(text: str, markers: Sequence[str], least: int = 0) -> int:
    """Where the longest end of `text` that begins some marker starts; the text's length if there is none."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(least, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        start = at if at >= 0 else start
    return start


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Cursor:
    """Reading costs what is read, however much text is waiting: a model can be made to write anything."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # where its unread part begins
        self._mark: int | None = None
        self._earlier: list[str] = []  # what was read since the mark, and is no longer in the text
        self.ended = False
        self.cut = False

    def feed(self, text: str) -> None:
        if self._mark is not None:
            self._earlier.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, cut: bool) -> None:
        """If the text was `cut` short, the beginning of a marker at its end is dropped rather than read as text."""
        self.ended, self.cut = True, cut

    @property
    def at_cut(self) -> bool:
        return self.cut and self._at == len(self._text)

    def mark(self) -> None:
        self._mark, self._earlier = self._at, []

    def unmark(self) -> None:
        self._mark, self._earlier = None, []

    def rewind(self) -> None:
        """To the mark, if there is one."""
        if self._mark is not None:
            self._text, self._at = "".join(self._earlier) + self._text, self._mark
        self.unmark()

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def peek(self, count: int = 1) -> Reader[str]:
        """The next characters, or fewer at the end."""
        while len(self._text) < self._at + count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def skip(self, characters: str = SPACE) -> Reader[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.take(1)

    def sees(self, literal: str) -> Reader[bool]:
        """Whether `literal` comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal and literal.startswith(ahead):
            if self.ended:
                self._text = self._text[: self._at] if self.cut else self._text
                return False
            yield
        return ahead == literal

    def accept(self, literal: str) -> Reader[bool]:
        """Take `literal` if it comes next."""
        return (yield from self.sees(literal)) and bool(self.take(len(literal)))

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reader[str | None]:
        """Pass text on up to the first marker, which is returned but not taken. None at the end."""
        while True:
            unsure = possible_start(self._text, markers, self._at)
            found = _any_of(markers).search(self._text, self._at)
            if found and (found.start() <= unsure or self.ended):
                emit(self.take(found.start() - self._at))
                return found[0]
            emit(self.take((len(self._text) if self.ended and not self.cut else unsure) - self._at))
            if self.ended:
                self._text = self._text[: self._at]
                return None
            yield

    def text_until(self, *markers: str) -> Reader[str | None]:
        """The text before the first marker; None if there is no marker."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(markers, pieces.append)) else None
