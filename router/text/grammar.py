"""Writes the one grammar that holds an answer to its constraint and its tools, and leaves its reasoning free."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
from llguidance import gbnf_to_lark

from baton.core.errors import RequestError, check_size, first_line, invalid
from baton.router import limits
from baton.router.text.parser import OutputSyntax, Thinking
from baton.router.text.tools import Tool, Toolset
from baton.v1 import inference_pb2 as pb

_ANY_TEXT = "/(?s:.*)/"
# This matches a token's <name>. It also matches Lark's strings, comments and regexes, to skip any names in them.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\])*+"?|(?:#|//).*|/(?:\\.|[^/\\])++/?|<[^<>\s]++>')


def write_grammar(constraint: pb.Constraint, syntax: OutputSyntax | None, added_tokens: Mapping[str, int]) -> str:
    """Returns the grammar in llguidance's format, or "" if the answer is free. The worker translates its schemas."""
    content = _read_constraint(constraint, added_tokens)
    tools = syntax.tools if syntax else None
    if not content and not (tools and tools.needs_grammar):
        return ""
    if not syntax or (not tools and syntax.thinking is Thinking.OFF):
        return json.dumps({"grammars": [content]}, ensure_ascii=False)
    return _LarkWriter(syntax, added_tokens).write(content)


def attribute_grammar_error(refusal: RequestError, field: str, syntax: OutputSyntax | None) -> RequestError:
    """Turns a worker's refusal of the grammar into an error about the tool that it names, or else about `field`."""
    part = re.fullmatch(r"grammar (cannot be enforced: )in (?:tool_(\d+)|content): (.*)", refusal.message)
    if not part:
        return refusal.about(field)
    problem, index, cause = part.groups()
    if index and syntax and syntax.tools:
        name = list(syntax.tools.offered)[int(index)]
        return invalid(f"chat.tools[{index}]", f"({name}) has parameters that {problem}{cause}")
    return invalid(field, problem + cause)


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
            except Exception as error:  # The GBNF parser raises bare Exceptions.
                raise invalid(field, f"is neither Lark nor GBNF: {first_line(error)[:300]}") from error
    return None


def _json(schema: Mapping[str, Any], lenient: bool = False) -> dict[str, Any]:
    """If `lenient`, keywords that cannot be enforced are passed over rather than refused."""
    return {"json_schema": {**schema, "x-guidance": {"lenient": lenient}}}


def _with_token_ids(lark: str, added_tokens: Mapping[str, int]) -> str:
    """llguidance finds only special tokens by name, but a grammar may name any that was added, such as <think>."""

    def replace(match: re.Match[str]) -> str:
        piece = match[0]
        is_added_token = piece.startswith("<") and piece in added_tokens
        return f"<[{added_tokens[piece]}]>" if is_added_token else piece

    return _LARK_PIECE.sub(replace, lark)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _text_without(markers: Sequence[str]) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({' | '.join(map(_literal, markers))}) {_ANY_TEXT})"


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """A tool takes only the arguments that its schema lists, unless the schema allows or needs others."""
    schema = tool.parameters or {"properties": {}}
    listed = schema.get("properties")
    required = schema.get("required")
    required_keys = required if isinstance(required, list) else ()
    lists_all_required = isinstance(listed, dict) and all(str(key) in listed for key in required_keys)
    is_composed = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    if lists_all_required and not is_composed:
        return {"type": "object", "additionalProperties": False, **schema}
    return {"type": "object", **schema}


class _LarkWriter:
    """Collects the rules of a Lark grammar, and the grammars that it refers to."""

    def __init__(self, syntax: OutputSyntax, added_tokens: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._tokens = {marker: added_tokens[marker] for marker in syntax.markers if marker in added_tokens}
        self._rules: list[str] = []
        self._inner: list[dict[str, Any]] = []

    def write(self, content: dict[str, Any] | None) -> str:
        tools = self._syntax.tools
        thinking = self._syntax.thinking
        tags = self._syntax.tags
        if tools:
            answer = self._answer_with(tools, content)
        else:
            assert content
            answer = self._refer("content", content)
        reasoning = ""
        if thinking is not Thinking.OFF:
            reasoning = f"{self._free_until(tags.end, [tags.end])} {self._exactly(tags.gap)}"
        if thinking is Thinking.POSSIBLE:
            reasoning = f"({self._exactly(tags.begin)} {reasoning})?"
        lark = "\n".join([f"start: {reasoning} ({answer})", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._inner]}, ensure_ascii=False)

    def _add_call_rule(self, tools: Toolset, has_content: bool) -> None:
        """Adds the rule `call`, which matches one call of any tool that may be called."""
        tool_format = self._syntax.tool_format
        options = []
        for index, (name, tool) in enumerate(tools.offered.items()):
            if name not in tools.callable:
                continue
            schema = _arguments_schema(tool) if tools.required or tool.strict else {"type": "object"}
            arguments = self._refer(f"tool_{index}", _json(schema, lenient=not tool.strict))
            head = tool_format.head.replace("NAME", name)
            # A bare call begins as JSON content does, and the lexer never backtracks, so both need the same lexemes.
            pieces = re.findall(r'"[^"]*"|.', head) if tool_format.opener_is_optional and has_content else [head]
            options.append(f"{' '.join(map(self._exactly, pieces))} {arguments} {self._exactly(tool_format.tail)}")
        self._rules.append(f"call: {' | '.join(options)}")

    def _answer_with(self, tools: Toolset, content: dict[str, Any] | None) -> str:
        """Returns the expression for all that follows the reasoning: calls, content, or either."""
        tool_format = self._syntax.tool_format
        self._add_call_rule(tools, has_content=bool(content))
        more = f"({self._exactly(tool_format.separator)} call)*" if tools.parallel else ""
        begin = f'" "? {self._exactly(tool_format.begin)}' if tool_format.begin else ""
        calls = f"{begin} call {more} {self._exactly(tool_format.end)}"
        opener = "" if tool_format.opener_is_optional else self._exactly(tool_format.openers[0])
        if tools.required:
            return f"{opener} {calls}"
        if content:
            return f"{opener} {calls} | {self._refer('content', content)}"
        if tool_format.opener_is_optional:
            self._rules.append(rf"CONTENT: /[^{{\s](?s:.*)/ & {_text_without(tool_format.openers)}")
            return f"({self._exactly(tool_format.openers[0])})? {calls} | CONTENT"
        self._rules.append(f"CONTENT: {_text_without(tool_format.openers)}")
        if tool_format.openers[0] in self._tokens:
            return f"CONTENT ({opener} {calls})?"
        return f"{self._free_until(tool_format.openers[0], tool_format.openers)} {calls} | CONTENT"

    def _free_until(self, marker: str, forbidden: Sequence[str]) -> str:
        """Returns an expression for any text that holds nothing `forbidden`, followed by the marker."""
        name = f"FREE_{len(self._rules)}"
        self._rules.append(f"{name}: {_text_without(forbidden)}")
        if marker in self._tokens:
            return f"{name} {self._exactly(marker)}"
        # The lexer never backtracks, so the text and the marker must be one lazy lexeme.
        self._rules.append(f"{name.lower()}[lazy]: {name} {_literal(marker)}")
        return name.lower()

    def _refer(self, name: str, grammar: dict[str, Any]) -> str:
        """Adds an inner grammar. A worker's error gives its name, which `attribute_grammar_error` reads."""
        self._inner.append({"name": name, **grammar})
        return f"@{name}"

    def _exactly(self, text: str) -> str:
        """Returns an expression for exactly this text. A marker that has a token of its own is written as its id."""
        parts = [text]
        if self._tokens:
            any_marker = "|".join(map(re.escape, self._tokens))
            parts = re.split(f"({any_marker})", text)
        terms = [f"<[{self._tokens[part]}]>" if part in self._tokens else _literal(part) for part in parts if part]
        return " ".join(terms)
