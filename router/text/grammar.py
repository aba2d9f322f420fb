"""Writes the one grammar that holds an answer to its constraint and its tools, and leaves its reasoning free."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
from llguidance import gbnf_to_lark

from baton.core.errors import RequestError, check_size, first_line, invalid
from baton.router import limits
from baton.router.text.parser import Syntax, Thinking
from baton.router.text.tools import Tool, Toolset
from baton.v1 import inference_pb2 as pb

_ANY_TEXT = "/(?s:.*)/"
# Lark's strings, comments and regular expressions, and the names of tokens that stand between them.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\])*+"?|(?:#|//).*|/(?:\\.|[^/\\])++/?|<[^<>\s]++>')


def write_grammar(constraint: pb.Constraint, syntax: Syntax | None, added_tokens: Mapping[str, int]) -> str:
    """In llguidance's format, whose schemas the worker translates. Empty if the answer is free."""
    content, tools = _read_constraint(constraint, added_tokens), syntax.tools if syntax else None
    if not content and not (tools and tools.needs_grammar):
        return ""
    if content and not (syntax and (tools or syntax.thinking is not Thinking.OFF)):
        return json.dumps({"grammars": [content]}, ensure_ascii=False)
    assert syntax
    return _Writer(syntax, added_tokens).write(content)


def blame(refusal: RequestError, field: str, syntax: Syntax | None) -> RequestError:
    """A worker's refusal of the grammar, as one of the tool that it names, or else of `field`."""
    part = re.fullmatch(r"grammar (cannot be enforced: )in (?:tool_(\d+)|content): (.*)", refusal.message)
    if not part:
        return refusal.about(field)
    verdict, index, cause = part.groups()
    if index and syntax and syntax.tools:
        name = list(syntax.tools.offered)[int(index)]
        return invalid(f"chat.tools[{index}]", f"({name}) has parameters that {verdict}{cause}")
    return invalid(field, verdict + cause)


def _read_constraint(constraint: pb.Constraint, added_tokens: Mapping[str, int]) -> dict[str, Any] | None:
    kind = constraint.WhichOneof("kind")
    field = f"constraint.{kind}"
    check_size(field, constraint.ByteSize(), limits.MAX_SCHEMA_CHARACTERS, "bytes")
    match kind:
        case "json_schema":
            return _json(limits.read_json_object(field, constraint.json_schema))
        case "json_object" if constraint.json_object:
            return _json({"type": "object"})
        case "regex":
            return {"lark_grammar": f"start: /{llguidance.regex_to_lark(constraint.regex or '()', use_ascii='d')}/"}
        case "choice":
            if not constraint.choice.values:
                raise invalid(field, "must hold at least one text")
            return {"lark_grammar": f"start: {' | '.join(map(_literal, constraint.choice.values))}"}
        case "grammar":
            try:
                return {"lark_grammar": _with_token_ids(gbnf_to_lark.any_to_lark(constraint.grammar), added_tokens)}
            except Exception as error:  # its parser raises bare Exceptions
                raise invalid(field, f"is neither Lark nor GBNF: {first_line(error)[:300]}") from error
    return None


def _json(schema: Mapping[str, Any], lenient: bool = False) -> dict[str, Any]:
    """If `lenient`, keywords that cannot be enforced are passed over rather than refused."""
    return {"json_schema": {**schema, "x-guidance": {"lenient": lenient}}}


def _with_token_ids(lark: str, added_tokens: Mapping[str, int]) -> str:
    """llguidance finds only special tokens by name, but a grammar may name any that was added, such as <think>."""
    return _LARK_PIECE.sub(
        lambda piece: f"<[{added_tokens[piece[0]]}]>" if piece[0][0] == "<" and piece[0] in added_tokens else piece[0],
        lark,
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _text_without(markers: Sequence[str]) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({' | '.join(map(_literal, markers))}) {_ANY_TEXT})"


def _arguments(tool: Tool) -> dict[str, Any]:
    """A function takes the arguments that it lists, and no others unless it says so."""
    schema = tool.parameters or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required")
    complete = isinstance(listed, dict) and all(
        str(key) in listed for key in (required if isinstance(required, list) else ())
    )
    closed = complete and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"type": "object", **({"additionalProperties": False} if closed else {}), **schema}


class _Writer:
    """Collects the rules of a Lark grammar, and the grammars that it refers to."""

    def __init__(self, syntax: Syntax, added_tokens: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._tokens = {marker: added_tokens[marker] for marker in syntax.markers if marker in added_tokens}
        self._rules: list[str] = []
        self._inner: list[dict[str, Any]] = []

    def write(self, content: dict[str, Any] | None) -> str:
        tools, thinking, tags = self._syntax.tools, self._syntax.thinking, self._syntax.tags
        if tools:
            answer = self._answer_with(tools, content)
        else:
            assert content
            answer = self._refer("content", content)
        thought = ""
        if thinking is not Thinking.OFF:
            thought = f"{self._free_until(tags.end, [tags.end])} {self._spell(tags.gap)}"
            thought = thought if thinking is Thinking.OPEN else f"({self._spell(tags.begin)} {thought})?"
        lark = "\n".join([f"start: {thought} ({answer})", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._inner]}, ensure_ascii=False)

    def _answer_with(self, tools: Toolset, content: dict[str, Any] | None) -> str:
        dialect = self._syntax.dialect
        options = []
        for index, (name, tool) in enumerate(tools.offered.items()):
            if name not in tools.callable:
                continue
            schema = _arguments(tool) if tools.required or tool.strict else {"type": "object"}
            arguments = self._refer(f"tool_{index}", _json(schema, lenient=not tool.strict))
            head = dialect.head.replace("NAME", name)
            # A bare call begins as JSON content does, and the lexer never backtracks, so both need the same lexemes.
            pieces = re.findall(r'"[^"]*"|.', head) if dialect.bare and content else [head]
            options.append(f"{' '.join(map(self._spell, pieces))} {arguments} {self._spell(dialect.tail)}")
        self._rules.append(f"call: {' | '.join(options)}")
        more = f"({self._spell(dialect.separator)} call)*" if tools.parallel else ""
        begin = f'" "? {self._spell(dialect.begin)}' if dialect.begin else ""
        calls = f"{begin} call {more} {self._spell(dialect.end)}"
        opener = "" if dialect.bare else self._spell(dialect.openers[0])
        if tools.required:
            return f"{opener} {calls}"
        if content:
            return f"{opener} {calls} | {self._refer('content', content)}"
        if dialect.bare:
            self._rules.append(rf"CONTENT: /[^{{\s](?s:.*)/ & {_text_without(dialect.openers)}")
            return f"({self._spell(dialect.openers[0])})? {calls} | CONTENT"
        self._rules.append(f"CONTENT: {_text_without(dialect.openers)}")
        if dialect.openers[0] in self._tokens:
            return f"CONTENT ({opener} {calls})?"
        return f"{self._free_until(dialect.openers[0], dialect.openers)} {calls} | CONTENT"

    def _free_until(self, marker: str, forbidden: Sequence[str]) -> str:
        """Any text without what is `forbidden`, then the marker."""
        name = f"FREE_{len(self._rules)}"
        self._rules.append(f"{name}: {_text_without(forbidden)}")
        if marker in self._tokens:
            return f"{name} {self._spell(marker)}"
        self._rules.append(f"{name.lower()}[lazy]: {name} {_literal(marker)}")  # the lexer never backtracks
        return name.lower()

    def _refer(self, name: str, grammar: dict[str, Any]) -> str:
        """The name is for `blame`."""
        self._inner.append({"name": name, **grammar})
        return f"@{name}"

    def _spell(self, text: str) -> str:
        """A marker that is a token of its own is written as that token."""
        parts = re.split(f"({'|'.join(map(re.escape, self._tokens))})", text) if self._tokens else [text]
        return " ".join(f"<[{self._tokens[p]}]>" if p in self._tokens else _literal(p) for p in parts if p)
