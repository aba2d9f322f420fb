"""Reads text that is still arriving.

A reader is a generator that yields when it needs more. It is written as if all the text were there, so what it finds
cannot depend on where the pieces were cut.
"""

import json
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = " \t\r\n"


def possible_start(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that begins some marker starts; the text's length if there is none."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        start = at if at >= 0 else start
    return start


class Cursor:
    def __init__(self) -> None:
        self._text = ""  # unread
        self._since_mark: list[str] | None = None
        self._ended = False
        self._cut = False

    def feed(self, text: str) -> None:
        self._text += text

    def end(self, cut: bool) -> None:
        """If the text was `cut` short, the beginning of a marker at its end is dropped rather than read as text."""
        self._ended, self._cut = True, cut

    @property
    def at_cut(self) -> bool:
        return self._cut and not self._text

    def mark(self) -> None:
        self._since_mark = []

    def unmark(self) -> None:
        self._since_mark = None

    def rewind(self) -> None:
        self._text, self._since_mark = "".join(self._since_mark or ()) + self._text, None

    def take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        if self._since_mark is not None:
            self._since_mark.append(taken)
        return taken

    def peek(self) -> Reader[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def skip(self, characters: str = SPACE) -> Reader[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.take(1)

    def sees(self, literal: str) -> Reader[bool]:
        """Whether `literal` comes next."""
        while len(self._text) < len(literal) and literal.startswith(self._text):
            if self._ended:
                self._text = "" if self._cut else self._text
                return False
            yield
        return self._text.startswith(literal)

    def accept(self, literal: str) -> Reader[bool]:
        """Take `literal` if it comes next."""
        return (yield from self.sees(literal)) and bool(self.take(len(literal)))

    def until(self, markers: Sequence[str], emit: Emit) -> Reader[str | None]:
        """Pass text on up to the first marker, which is returned but not taken. None at the end."""
        while True:
            unsure = possible_start(self._text, markers)
            found = [(at, marker) for marker in markers if (at := self._text.find(marker)) >= 0]
            if found and (min(found)[0] <= unsure or self._ended):
                at, marker = min(found)
                emit(self.take(at))
                return marker
            emit(self.take(len(self._text) if self._ended and not self._cut else unsure))
            if self._ended:
                self._text = ""
                return None
            yield

    def text_until(self, *markers: str) -> Reader[str | None]:
        """The text before the first marker; None if there is no marker."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(markers, pieces.append)) else None

    def json_text(self, emit: Emit) -> Reader[None]:
        """Pass on one JSON value as it is written. If it is malformed, it ends at the next tag."""
        depth, quoted, escaped = 0, False, False
        while (yield from self.peek()):
            for at, character in enumerate(self._text):
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character == "<" or (not depth and character in ",}]"):
                    emit(self.take(at))
                    return
                else:
                    quoted, depth = character == '"', depth + (character in "{[") - (character in "}]")
                if not (quoted or depth) and character in '"}]':
                    emit(self.take(at + 1))
                    return
            emit(self.take(len(self._text)))

    def json_value(self) -> Reader[Any]:
        """None if it is not valid."""
        pieces: list[str] = []
        yield from self.json_text(pieces.append)
        try:
            return json.loads("".join(pieces))
        except (ValueError, RecursionError):
            return None
