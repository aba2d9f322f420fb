"""Sorts an answer's text, as it comes, into reasoning, content and tool calls."""

import base64
import enum
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from baton.router.text.cursor import Cursor, Reader
from baton.router.text.tool_formats import CallSink, ToolFormat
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
    """Whether the answer can begin with reasoning, given how the prompt ends."""

    OFF = enum.auto()
    POSSIBLE = enum.auto()  # The model may open a think tag.
    OPEN = enum.auto()  # The prompt has opened a think tag.


@dataclass(frozen=True)
class OutputSyntax:
    """What an answer may hold besides content."""

    thinking: Thinking
    tags: ThinkTags
    tool_format: ToolFormat
    tools: Toolset | None
    constrained: bool = False  # whether content follows a grammar, so a marker within it is only text

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = () if self.thinking is Thinking.OFF else (self.tags.begin, self.tags.end)
        return thinking + (self.tool_format.markers if self.tools else ())


def call_id(key: bytes, short: bool) -> str:
    letters = base64.b32encode(hashlib.sha256(key).digest()).decode().lower()
    return letters[:9] if short else f"call_{letters[:24]}"


class _TrailingSpaceBuffer:
    """Holds white space back until more text follows it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self.held = ""
        self.emitted = 0  # characters
        self._emit = emit

    def add(self, text: str) -> None:
        if kept := text.rstrip():
            self._emit(self.held + kept)
            self.emitted += len(self.held) + len(kept)
            self.held = ""
        self.held += text[len(kept) :]


class OutputParser:
    """Parses one choice's text into `piece`, which the caller may replace between calls. Call ids derive from `key`."""

    def __init__(self, syntax: OutputSyntax, key: bytes, piece: pb.Choice) -> None:
        self.piece = piece
        self.calls = 0
        self.thinking = False
        self.done = False  # whether parsing is over, which is before the text's end if only one call is allowed
        self._syntax = syntax
        self._key = key
        self._cursor = Cursor()
        # Text is gathered in these lists, because each `+=` on a protobuf keeps another copy for the message's life.
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._text_around_calls = _TrailingSpaceBuffer(self._content.append)
        self._reader = self._read()

    def feed(self, text: str) -> None:
        self._cursor.feed(text)
        self._resume()

    def end(self, truncated: bool) -> None:
        self._cursor.end(truncated)
        self._resume()

    def _resume(self) -> None:
        try:
            next(self._reader)
        except StopIteration:
            self.done = True
        self.piece.text += "".join(self._content)
        self._content.clear()
        self._write_arguments()

    def _read(self) -> Reader[None]:
        yield from self._read_reasoning()
        if tools := self._syntax.tools:
            sink = CallSink(
                tools, self._syntax.tool_format, self._begin_call, self._arguments.append, self._text_around_calls.add
            )
            yield from self._read_with_calls(sink)
        else:
            yield from self._cursor.until((), self._content.append)

    def _read_reasoning(self) -> Reader[None]:
        cursor = self._cursor
        tags = self._syntax.tags
        self.thinking = self._syntax.thinking is Thinking.OPEN
        if self._syntax.thinking is Thinking.POSSIBLE:
            cursor.mark()
            yield from cursor.skip()
            self.thinking = yield from cursor.accept(tags.begin)
            if self.thinking:
                cursor.unmark()
            else:
                cursor.rewind()
        if self.thinking:
            yield from cursor.skip("\n")
            yield from cursor.until((tags.end,), _TrailingSpaceBuffer(self._add_reasoning).add)
            self.thinking = not (yield from cursor.accept(tags.end))
            for character in tags.gap:
                yield from cursor.accept(character)

    def _read_with_calls(self, sink: CallSink) -> Reader[None]:
        cursor = self._cursor
        tool_format = self._syntax.tool_format
        content = self._text_around_calls
        if tool_format.opener_is_optional or self._syntax.constrained:
            cursor.mark()
            yield from cursor.skip()
            if tool_format.opener_is_optional or (yield from cursor.sees(tool_format.openers[0])):
                yield from self._try_calls(sink)
            else:
                cursor.rewind()
        openers = () if self._syntax.constrained and not self.calls else tool_format.openers
        while sink.tools.parallel or not self.calls:
            opener = yield from cursor.until(openers, content.add)
            if not opener:
                break
            cursor.mark()
            found_call = yield from self._try_calls(sink)
            if not found_call and not cursor.at_truncated_end:
                content.add(cursor.take(len(opener)))  # The opener began no call, so it is ordinary text.
        if not self.calls:
            self._content.append(content.held)

    def _try_calls(self, sink: CallSink) -> Reader[bool]:
        """Returns whether a call was read. Text that turns out not to be one is put back, unless it was cut short."""
        cursor = self._cursor
        before = self.calls
        yield from self._syntax.tool_format.read(cursor, sink)
        if not cursor.at_truncated_end:
            cursor.rewind()
        return self.calls > before

    def _add_reasoning(self, text: str) -> None:
        self.piece.reasoning += text

    def _begin_call(self, name: str) -> None:
        self._write_arguments()
        new_id = call_id(b"%b %d" % (self._key, self.calls), self._syntax.tool_format.short_ids)
        self.piece.tool_calls.add(index=self.calls, id=new_id, name=name, text_offset=self._text_around_calls.emitted)
        self.calls += 1
        self._cursor.unmark()

    def _write_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            calls = self.piece.tool_calls
            if not calls:  # The call began in an earlier piece.
                calls.add(index=self.calls - 1)
            calls[-1].arguments += arguments
        self._arguments.clear()
