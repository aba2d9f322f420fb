"""Asks llguidance what a Lark terminal for JSON strings matches."""

import json
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.engine.schemas.keywords import SchemaError

_BYTES = LLTokenizer("byte")


def matching(terminal: str, texts: Iterable[str]) -> list[str]:
    spellings = {text: json.dumps(text, ensure_ascii=False).encode() for text in texts}
    possible = _viable_prefixes(terminal, spellings.values())
    return [text for text, spelled in spellings.items() if spelled in possible]


def is_empty(terminal: str) -> bool:
    return not _viable_prefixes(terminal, [b'"'])


def _viable_prefixes(terminal: str, candidates: Iterable[bytes]) -> set[bytes]:
    """Returns the candidates that a match can begin with."""
    grammar = f"start: STRING\nSTRING: {terminal}"
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    found = {candidate for candidate in candidates if matcher.validate_tokens(list(candidate)) == len(candidate)}
    if matcher.is_error():
        raise SchemaError(f"the conditions on a string are too complex: {matcher.get_error()}")
    return found
