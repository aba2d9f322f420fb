"""Reads one JSON value of a tool call while it is being written, however badly."""

import json
import re
from collections.abc import Sequence
from typing import Any

from baton.router.text.cursor import Cursor, Emit, Reader

_SIGNS = tuple('"\\,<[]{}')  # every marker begins with one of them
_LOOKAHEAD = 256  # characters; the stream waits for them
_REST_OF_STRING = r'(?:[^"\\\n]|\\.)*+'
_BROKEN_STRING = re.compile(_REST_OF_STRING + r'(?:\n|"\s*[^\s,:}\]])', re.DOTALL)
_ENDLESS_STRING = re.compile(_REST_OF_STRING + r"\\?\Z", re.DOTALL)


def pass_json(cursor: Cursor, markers: Sequence[str], emit: Emit) -> Reader[None]:
    """Pass the value on as it is written. If it is malformed, it ends at the next tag or marker."""
    depth, quoted = 0, False
    while sign := (yield from cursor.until(_SIGNS, emit)):
        if not quoted and (sign == "<" or (not depth and sign in ",}]")):
            return
        for marker in markers:
            if (yield from cursor.sees(marker)) and not (quoted and (yield from _string_goes_on(cursor))):
                return
        emit(cursor.take(1))
        if sign == "\\" and (yield from cursor.peek()) in '"\\':
            emit(cursor.take(1))
        elif sign == '"':
            quoted = not quoted
        elif not quoted:
            depth += (sign in "{[") - (sign in "}]")
        if not (quoted or depth) and sign in '"}]':
            return


def _string_goes_on(cursor: Cursor) -> Reader[bool]:
    """A marker within a string is part of it, unless what follows shows that the model forgot the closing quote."""
    ahead = yield from cursor.peek(_LOOKAHEAD)
    is_all = len(ahead) < _LOOKAHEAD and not cursor.cut
    return not (_BROKEN_STRING.match(ahead) or (is_all and _ENDLESS_STRING.match(ahead)))


def read_json(cursor: Cursor, markers: Sequence[str]) -> Reader[tuple[Any, str]]:
    """The value, which is None if it is not valid, and its text."""
    pieces: list[str] = []
    yield from pass_json(cursor, markers, pieces.append)
    text = "".join(pieces)
    try:
        return json.loads(text), text
    except (ValueError, RecursionError):
        return None, text
