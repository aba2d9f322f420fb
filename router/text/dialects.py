"""The ways in which models write tool calls: how to read each, and how to write it."""

import json
import re
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from baton.router.text.cursor import SPACE, Cursor, Emit, Reader
from baton.router.text.json_reader import pass_json, read_json
from baton.router.text.tools import TOOL_NAME, Toolset

_ARGUMENTS = ("arguments", "parameters")


@dataclass(frozen=True)
class Calls:
    """What a reader looks for, and where it puts what it finds."""

    tools: Toolset
    dialect: "Dialect"
    begin: Emit  # takes the tool's name
    arguments: Emit
    text: Emit  # what lies within the markup and belongs to no call; never between the pieces of arguments


@dataclass(frozen=True)
class Dialect:
    """Calls are written: openers[0], begin, then `head` + JSON + `tail` for each with `separator` between, and end."""

    read: Callable[[Cursor, Calls], Reader[None]]  # starts at an opener, and stops at the first sign of no call
    openers: tuple[str, ...]
    markers: tuple[str, ...]  # those that may be tokens of their own
    head: str  # with NAME for the tool's name
    tail: str
    separator: str
    begin: str = ""
    end: str = ""
    bare: bool = False  # calls at the start of an answer need no opener
    short_ids: bool = False  # the template wants call ids of nine letters and digits

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        written = (self.head.replace("NAME", name) + arguments + self.tail for name, arguments in calls)
        return ("" if self.bare else self.openers[0]) + self.begin + self.separator.join(written) + self.end


def _read_json_call(cursor: Cursor, calls: Calls, bare: bool = False) -> Reader[bool]:
    """{"name": ..., "arguments": {...}}. False if that is not what comes.

    A `bare` call has no marker, so only an offered tool's name, ahead of the arguments, tells it from other JSON.
    """
    early: list[str] = []  # arguments that come before the name
    if not (yield from cursor.accept("{")):
        return False
    while (yield from _has_key(cursor)):
        key = yield from _read_value(cursor, calls, ("name", "type") if bare else None)
        if key not in ("name", "type", "id", *_ARGUMENTS):
            break
        yield from cursor.skip(SPACE + ":")
        if key in _ARGUMENTS and not early:
            yield from _read_arguments(cursor, calls, early.append)
            continue
        expected = calls.tools.offered if key == "name" else ("function",)
        value = yield from _read_value(cursor, calls, expected if bare else None)
        if (bare or key == "name") and not (isinstance(value, str) and TOOL_NAME.fullmatch(value)):
            break
        if key == "name":
            calls.begin(value)
            calls.arguments("".join(early))
            yield from _read_after_name(cursor, calls, has_arguments=bool(early))
            return True
    return False


def _read_after_name(cursor: Cursor, calls: Calls, has_arguments: bool) -> Reader[None]:
    """Other fields are passed over, but not a broken one: it may have run on into the text after the call."""
    broken = ""
    while not broken and (yield from _has_key(cursor)):
        key, text = yield from read_json(cursor, calls.dialect.markers)
        if key is None:
            broken = text
            continue
        yield from cursor.skip(SPACE + ":")
        if key in _ARGUMENTS and not has_arguments:
            has_arguments = True
            yield from _read_arguments(cursor, calls, calls.arguments)
            continue
        value, text = yield from read_json(cursor, calls.dialect.markers)
        broken = text if value is None and text.strip() != "null" else ""
    if cursor.at_cut:
        return
    calls.text(broken) if has_arguments else calls.arguments(broken or "{}")
    yield from cursor.accept("}")


def _has_key(cursor: Cursor) -> Reader[bool]:
    yield from cursor.skip(SPACE + ",")
    return (yield from cursor.peek()) == '"'


def _read_value(cursor: Cursor, calls: Calls, options: Iterable[str] | None) -> Reader[Any]:
    """With `options`, only one of those strings is taken, so that other text is known for what it is at once."""
    if options is None:
        return (yield from read_json(cursor, calls.dialect.markers))[0]
    for option in options:
        if (yield from cursor.accept(f'"{option}"')):
            return option
    return None


def _read_arguments(cursor: Cursor, calls: Calls, emit: Emit) -> Reader[None]:
    if (yield from cursor.peek()) == "{":
        yield from pass_json(cursor, calls.dialect.markers, emit)
        return
    value, text = yield from read_json(cursor, calls.dialect.markers)
    if isinstance(value, str):  # JSON within a string
        emit(value.encode(errors="replace").decode() or "{}")
    elif not cursor.at_cut:
        emit("{}" if text.strip() in ("", "null") else text)


def _read_tagged(cursor: Cursor, calls: Calls) -> Reader[None]:
    """Hermes' JSON or Qwen3-Coder's XML, between tags."""
    tagged = yield from cursor.accept("<tool_call>")
    yield from cursor.skip()
    read = _read_json_call if (yield from cursor.peek()) == "{" else _read_function
    if not (yield from read(cursor, calls)):
        return
    cursor.mark()
    yield from cursor.skip(SPACE + "}")  # models often close one brace too many
    if not (yield from cursor.sees("</tool_call>")) and not cursor.at_cut:
        cursor.rewind()
        if tagged and calls.tools.parallel:
            yield from cursor.until(("</tool_call>", *calls.dialect.openers), calls.text)
    cursor.unmark()
    yield from cursor.accept("</tool_call>")


def _read_function(cursor: Cursor, calls: Calls) -> Reader[bool]:
    """<function=NAME> <parameter=KEY> VALUE </parameter> ... </function>"""
    if not (yield from cursor.accept("<function=")):
        return False
    if not TOOL_NAME.fullmatch(name := (yield from cursor.text_until(">", " ", "\n", "<")) or ""):
        return False
    if not (yield from cursor.accept(">")):
        return False
    calls.begin(name)
    calls.arguments("{")
    tool, comma, stray = calls.tools.offered.get(name), "", list[str]()
    properties = (tool.parameters or {}).get("properties") if tool else None
    tags = ("<parameter=", "</function>", "</tool_call>", *calls.dialect.openers)
    while (yield from cursor.until(tags, stray.append)) == "<parameter=":
        cursor.take(len("<parameter="))
        if (key := (yield from cursor.text_until(">", "\n", "<"))) is None:
            break
        yield from cursor.accept(">")
        calls.arguments(f"{comma}{_dump(key)}: ")
        yield from _read_parameter(cursor, calls, _types(properties.get(key) if isinstance(properties, dict) else None))
        yield from cursor.accept("\n")
        yield from cursor.accept("</parameter>")
        comma = ", "
    if not cursor.at_cut:
        calls.arguments("}")
    if "".join(stray).strip():
        calls.text("".join(stray))
    yield from cursor.accept("</function>")
    return True


def _read_parameter(cursor: Cursor, calls: Calls, types: set[str]) -> Reader[None]:
    """A value is written without quotes, so only its schema can tell 5 from "5"."""
    ends = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>", "\n</tool_call>")
    yield from cursor.accept("\n")
    if types == {"string"}:
        calls.arguments('"')
        yield from cursor.until(ends, lambda piece: calls.arguments(_dump(piece)[1:-1]))
        calls.arguments("" if cursor.at_cut else '"')
        return
    pieces: list[str] = []
    yield from cursor.until(ends, pieces.append)
    text = "".join(pieces)
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        written = _dump(value)
        written.encode()
    except (ValueError, RecursionError):
        written = _dump(text)
    else:
        if "string" in types and not types & _JSON_TYPES[type(value)]:
            written = _dump(text)
    calls.arguments("" if cursor.at_cut else written)


_JSON_TYPES: Mapping[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: set(),
    list: {"array"},
    dict: {"object"},
}


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    own = {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
    return own.union(*map(_types, options if isinstance(options, list) else ()))


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _read_llama(cursor: Cursor, calls: Calls) -> Reader[None]:
    yield from cursor.accept("<|python_tag|>")
    yield from cursor.skip()
    while (yield from _read_json_call(cursor, calls, bare=True)) and calls.tools.parallel:
        yield from cursor.skip(SPACE + ";,")
        cursor.mark()


def _read_mistral(cursor: Cursor, calls: Calls) -> Reader[None]:
    """A JSON array of calls, or in newer models NAME[ARGS]{...}."""
    yield from cursor.accept("[TOOL_CALLS]")
    yield from cursor.skip()
    if (yield from cursor.accept("[")):
        yield from cursor.skip()
        while (yield from _read_json_call(cursor, calls)):
            yield from cursor.skip(SPACE + ",")
            if (yield from cursor.accept("]")) or not calls.tools.parallel:
                return
            cursor.mark()
        return
    name = ((yield from cursor.text_until("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "{")) or "").strip()
    if not TOOL_NAME.fullmatch(name) or (yield from cursor.sees("[TOOL_CALLS]")):
        return
    calls.begin(name)
    if (yield from cursor.accept("[CALL_ID]")):
        yield from cursor.skip(SPACE + string.ascii_letters + string.digits + "_-")
    yield from cursor.accept("[ARGS]")
    yield from cursor.skip()
    yield from _read_arguments(cursor, calls, calls.arguments)


_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = Dialect(
    _read_tagged,
    openers=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>"),
    head="\n" + _JSON_HEAD,
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
)
_MISTRAL = Dialect(
    _read_mistral,
    openers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    head=_JSON_HEAD,
    tail="}",
    separator=", ",
    begin="[",
    end="]",
    short_ids=True,
)
DIALECTS = {
    "hermes": _HERMES,
    # XML cannot be held to a JSON schema, so a forced call is Hermes' JSON within the same tags.
    "qwen3_coder": replace(_HERMES, openers=("<tool_call>", "<function=")),
    "llama3_json": Dialect(
        _read_llama,
        openers=("<|python_tag|>",),
        markers=("<|python_tag|>",),
        head='{"name": "NAME", "parameters": ',
        tail="}",
        separator="; ",
        bare=True,
    ),
    "mistral": _MISTRAL,
}
_SIGNS = {
    "qwen3_coder": r"<function=",
    "hermes": r'(?s)<tool_call>.*"arguments\\?":',  # others use the same tag around something that is not JSON
    "mistral": r"\[TOOL_CALLS\]",
    "llama3_json": r"<\|python_tag\|>|<\|start_header_id\|>ipython",
}


def detect_dialect(template: str) -> str | None:
    return next((name for name, sign in _SIGNS.items() if re.search(sign, template)), None)


def dialect_for(name: str, template: str) -> Dialect:
    if name == "mistral" and "[ARGS]" in template:
        return replace(_MISTRAL, head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", begin="", end="")
    return DIALECTS[name]
