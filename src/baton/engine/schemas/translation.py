"""Writes the Lark grammar for a schema, with a rule for each value within it."""

import json
from collections.abc import Iterator
from typing import Any

from baton.engine.schemas import scalars, strings
from baton.engine.schemas.cases import Case, Cases, Schemas
from baton.engine.schemas.keywords import Document, SchemaError
from baton.engine.schemas.patterns import ANY_STRING, spell_pattern
from baton.engine.schemas.rules import EMPTY, Rules
from baton.engine.schemas.scalars import Numbers
from baton.engine.schemas.spellings import PLAIN, spell_texts

# JSON's tokens may be separated by a space, or by a new line and its indentation. Given any amount of white space, a
# small model may never stop writing it.
_GAP = r"gap: /[ \t]| ?\r?\n[ \t]{0,64}/?"


class Translation:
    """Translates any number of schemas into one grammar, since each grammar and terminal takes time to compile."""

    def __init__(self) -> None:
        self._cases = Cases()
        self._rules = Rules()
        self._names: dict[Schemas, str] = {}  # the name of each value's rule
        self._undefined: list[Schemas] = []

    def add(self, schema: dict[str, Any], lenient: bool) -> str:
        """Returns the name of the schema's rule. If `lenient`, keywords that cannot be enforced are ignored."""
        start = self._value((Document(schema, lenient).root,))
        while self._undefined:
            schemas = self._undefined.pop()
            self._cases.check_one_of(schemas)
            self._rules.extend(self._names[schemas], self._alternatives(self._cases.of(schemas)))
        self._rules.settle()
        if obstacles := self._rules.obstacles(start):
            paths = {name: schemas[0].path for schemas, name in self._names.items() if schemas}
            innermost = next(paths[name] for name in reversed(obstacles) if name in paths)
            raise SchemaError(f"no value can satisfy {innermost}")
        return start

    def write(self) -> str:
        """Returns the grammar, to which the caller adds a start rule."""
        return "\n".join([_GAP, *self._rules.lines()])

    def _value(self, schemas: Schemas) -> str:
        """Returns the name of the rule for a value. `add` defines the rule later."""
        schemas = tuple(dict.fromkeys(schemas))
        if schemas not in self._names:
            self._names[schemas] = self._rules.add()
            self._undefined.append(schemas)
        return self._names[schemas]

    def _alternatives(self, cases: list[Case]) -> list[str]:
        """All scalars share one terminal, since the parser limits how many terminals it weighs at once."""
        texts = [text for case in cases for text in scalars.listed_strings(case)]
        terminals = [scalars.listing_terminal(texts)] if texts else []
        alternatives: list[str] = []
        for case in cases:
            terminals += scalars.terminals(case)
            alternatives += self._unlisted(case) if case.values is None else self._listed(case)
        return alternatives + ([self._rules.terminal(" | ".join(dict.fromkeys(terminals)))] if terminals else [])

    def _unlisted(self, case: Case) -> Iterator[str]:
        if "integer" in case.types:
            numbers = Numbers.of(case)
            if numbers.skips_some and not numbers.is_empty:
                yield from scalars.multiples(numbers)
        if "array" in case.types:
            yield self._array(case)
        if "object" in case.types:
            yield self._object(case)

    def _listed(self, case: Case) -> Iterator[str]:
        """Yields an alternative for each array and object in a case's `const` or `enum`."""
        for value in case.listed:
            if isinstance(value, list):
                items = [{"const": item} for item in value]
                yield self._array(_and(case, prefixItems=items, minItems=len(items), maxItems=len(items)))
            elif isinstance(value, dict):
                members = {name: {"const": member} for name, member in value.items()}
                yield self._object(_and(case, properties=members, required=[*value], additionalProperties=False))

    def _array(self, case: Case) -> str:
        least, most = case.size("Items")
        length = case.prefix_length()
        rest = self._rules.add(_repeated(f"{self._value(case.item(length))} gap", length, least, most))
        for count in reversed(range(length)):
            item = f"{_comma(count)} {self._value(case.item(count))} gap"
            more = [f"{item} {rest}"] if most is None or count < most else []
            rest = self._rules.add(more + _ending(count, least, most))
        return f'"[" gap {rest} "]"'

    def _object(self, case: Case) -> str:
        """The listed properties come in their order, and then any others."""
        least, most = case.size("Properties")
        allowed, choices = self._property_names(case)
        members = self._listed_members(case, allowed)
        other = self._rules.add(self._other_members(case, allowed) if allowed else ())

        # Count the members that may come before each one. Counts above `top` make no difference, so they are merged.
        top = max(least if most is None else most, 1)
        counts_before = {}
        counts = {0}
        for name in members:
            counts_before[name] = counts
            counts = {min(count + 1, top) for count in counts} | (set() if name in case.required else counts)

        # `endings` has the ways to finish the object after each count of members. It is built back to front.
        endings = {}
        for count in counts:
            limits = [most, None if choices is None else count + len(choices - members.keys())]
            limit = min((limit for limit in limits if limit is not None), default=None)
            endings[count] = _repeated(other, count, least, limit)
        for name, member in reversed(members.items()):
            later = endings
            endings = {}
            for count in counts_before[name]:
                may_skip = name not in case.required
                following = min(count + 1, top)
                if most is None and counts_before[name] == {top}:  # llguidance would recurse along a chain of rules
                    piece = self._rules.add([f'"," gap {member}', EMPTY]) if may_skip else f'"," gap {member}'
                    endings[count] = [f"{piece} {self._rules.sequence(later[top])}"]
                    continue
                endings[count] = later[count].copy() if may_skip else []
                if most is None or count < most:
                    endings[count].append(f"{_comma(count)} {member} {self._rules.sequence(later[following])}")
            if len(endings) > 1:  # several alternatives will refer to each
                endings |= {count: [self._rules.add(ways)] for count, ways in endings.items() if count}
        return f'"{{" gap {self._rules.sequence(endings[0])} "}}"'

    def _listed_members(self, case: Case, allowed: str | None) -> dict[str, str]:
        """Returns the Lark text of each listed property: its name, a colon and its value."""
        names = case.names
        usable = set(names)
        if allowed != ANY_STRING:
            usable = set(strings.matching(allowed, names)) if allowed else set()
        is_plain = all(map(PLAIN.fullmatch, names))
        members = {}
        for name in names:
            key = self._rules.terminal(json.dumps(f'"{name}"') if is_plain else f"/{spell_texts([name])}/")
            value = self._value(case.listed_property(name)) if name in usable else self._rules.add()
            members[name] = f'{key} gap ":" gap {value} gap'
        return members

    def _property_names(self, case: Case) -> tuple[str | None, set[str] | None]:
        """Returns a terminal for the names that `propertyNames` allows, and the names if it lists them."""
        schemas = tuple(found for schema in case.schemas for found in schema.subschema("propertyNames"))
        self._cases.check_one_of(schemas)
        terminals = {name: terminal for name in self._cases.of(schemas) if (terminal := scalars.string_terminal(name))}
        if ANY_STRING in terminals.values():
            return ANY_STRING, None
        allowed = f"({' | '.join(terminals.values())})" if terminals else None
        if any(name.values is None for name in terminals):
            return allowed, None
        return allowed, {text for name in terminals for text in scalars.listed_strings(name)}

    def _other_members(self, case: Case, allowed: str) -> Iterator[str]:
        """Yields a member for each set of patterns that an unlisted name can match."""
        if not case.name_patterns and not any(found.types for found in self._cases.of(case.any_property(None, ()))):
            return
        unlisted = f"{allowed} & ~/{spell_texts(case.names)}/" if case.names else allowed
        is_empty = allowed != ANY_STRING and strings.is_empty(unlisted)
        terminals: dict[tuple[str, ...], str] = {} if is_empty else {(): unlisted}
        for pattern in case.name_patterns:
            spelled = spell_pattern(pattern)
            inside = {(*matched, pattern): f"{terminal} & {spelled}" for matched, terminal in terminals.items()}
            outside = {matched: f"{terminal} & ~{spelled}" for matched, terminal in terminals.items()}
            terminals = {matched: each for matched, each in (inside | outside).items() if not strings.is_empty(each)}
        for matched, terminal in terminals.items():
            yield f'{self._rules.terminal(terminal)} gap ":" gap {self._value(case.any_property(None, matched))} gap'


def _and(case: Case, **keywords: object) -> Case:
    first = case.schemas[0]
    return Case((first.document.read(keywords, first.path, first.resolver), *case.schemas))


def _repeated(element: str, count: int, least: int, most: int | None) -> list[str]:
    """Returns the ways to end a list that has `count` elements so far, and must have from `least` to `most`."""
    needed = max(least - count, 1)
    if most is not None and count + needed > most:
        return _ending(count, least, most)
    further = f"{{{needed - 1},{'' if most is None else most - count - 1}}}"
    more = "" if most == count + 1 else f'("," gap {element}){further}'
    return [f"{_comma(count)} {element} {more}", *_ending(count, least, most)]


def _ending(count: int, least: int, most: int | None) -> list[str]:
    return [EMPTY] if least <= count and (most is None or count <= most) else []


def _comma(count: int) -> str:
    return '"," gap' if count else ""
