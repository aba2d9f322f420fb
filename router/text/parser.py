"""Sorts an answer's text, as it comes, into reasoning, content and tool calls."""

import base64
import enum
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from baton.router.text.cursor import Cursor, Reader
from baton.router.text.dialects import Calls, Dialect
from baton.router.text.tools import Toolset
from baton.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class ThinkTags:
    """What a model writes around its reasoning."""

    begin: str
    end: str
    gap: str  # between the end and the answer


THINK_TAGS = {"think": ThinkTags("<think>", "</think>", "\n\n"), "mistral": ThinkTags("[THINK]", "[/THINK]", "")}


class Thinking(enum.Enum):
    """Where a prompt leaves a model that reasons."""

    OFF = enum.auto()
    POSSIBLE = enum.auto()  # it may open a think-tag
    OPEN = enum.auto()  # the prompt has opened one


@dataclass(frozen=True)
class Syntax:
    """What an answer may hold besides content."""

    thinking: Thinking
    tags: ThinkTags
    dialect: Dialect
    tools: Toolset | None
    constrained: bool = False  # content follows a grammar, so a marker within it is only text

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = () if self.thinking is Thinking.OFF else (self.tags.begin, self.tags.end)
        return thinking + (self.dialect.markers if self.tools else ())


def call_id(key: bytes, short: bool) -> str:
    letters = base64.b32encode(hashlib.sha256(key).digest()).decode().lower()
    return letters[:9] if short else f"call_{letters[:24]}"


class _Trimmed:
    """Holds white space back until more text follows it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self.held = ""
        self.emitted = 0  # characters
        self._emit = emit

    def add(self, text: str) -> None:
        if kept := text.rstrip():
            self._emit(self.held + kept)
            self.held, self.emitted = "", self.emitted + len(self.held) + len(kept)
        self.held += text[len(kept) :]


class Parser:
    """Writes to `piece`, which its owner replaces as it likes. Call ids follow from `key`."""

    def __init__(self, syntax: Syntax, key: bytes, piece: pb.Choice) -> None:
        self.piece = piece
        self.calls = 0
        self.thinking = False
        self.done = False  # all that was wanted has been read
        self._syntax = syntax
        self._key = key
        self._cursor = Cursor()
        # Not yet in the piece. Each `+=` on a message keeps another copy for as long as the message lives.
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._around_calls = _Trimmed(self._content.append)
        self._reader = self._read()

    def feed(self, text: str) -> None:
        self._cursor.feed(text)
        self._resume()

    def end(self, cut: bool) -> None:
        self._cursor.end(cut)
        self._resume()

    def _resume(self) -> None:
        self.done = next(self._reader, True) is True
        self.piece.text += "".join(self._content)
        self._content.clear()
        self._write_arguments()

    def _read(self) -> Reader[None]:
        yield from self._read_reasoning()
        if tools := self._syntax.tools:
            calls = Calls(tools, self._syntax.dialect, self._begin_call, self._arguments.append, self._around_calls.add)
            yield from self._read_with_calls(calls)
        else:
            yield from self._cursor.until((), self._content.append)

    def _read_reasoning(self) -> Reader[None]:
        cursor, tags, self.thinking = self._cursor, self._syntax.tags, self._syntax.thinking is Thinking.OPEN
        if self._syntax.thinking is Thinking.POSSIBLE:
            cursor.mark()
            yield from cursor.skip()
            self.thinking = yield from cursor.accept(tags.begin)
            cursor.unmark() if self.thinking else cursor.rewind()
        if self.thinking:
            yield from cursor.skip("\n")
            yield from cursor.until((tags.end,), _Trimmed(self._reasoning).add)
            self.thinking = not (yield from cursor.accept(tags.end))
            for character in tags.gap:
                yield from cursor.accept(character)

    def _read_with_calls(self, calls: Calls) -> Reader[None]:
        cursor, dialect, content = self._cursor, self._syntax.dialect, self._around_calls
        if dialect.bare or self._syntax.constrained:
            cursor.mark()
            yield from cursor.skip()
            if dialect.bare or (yield from cursor.sees(dialect.openers[0])):
                yield from self._try_calls(calls)
            else:
                cursor.rewind()
        openers = () if self._syntax.constrained and not self.calls else dialect.openers
        while calls.tools.parallel or not self.calls:
            if not (opener := (yield from cursor.until(openers, content.add))):
                break
            cursor.mark()
            if not (yield from self._try_calls(calls)) and not cursor.at_cut:
                content.add(cursor.take(len(opener)))  # no call after all, and nothing is lost
        if not self.calls:
            self._content.append(content.held)

    def _try_calls(self, calls: Calls) -> Reader[bool]:
        """Whatever turns out to be no call is put back, unless it was cut short."""
        cursor, before = self._cursor, self.calls
        yield from self._syntax.dialect.read(cursor, calls)
        if not cursor.at_cut:
            cursor.rewind()
        return self.calls > before

    def _reasoning(self, text: str) -> None:
        self.piece.reasoning += text

    def _begin_call(self, name: str) -> None:
        self._write_arguments()
        identity = call_id(b"%b %d" % (self._key, self.calls), self._syntax.dialect.short_ids)
        self.piece.tool_calls.add(index=self.calls, id=identity, name=name, text_offset=self._around_calls.emitted)
        self.calls += 1
        self._cursor.unmark()

    def _write_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            calls = self.piece.tool_calls
            (calls[-1] if calls else calls.add(index=self.calls - 1)).arguments += arguments
        self._arguments.clear()
