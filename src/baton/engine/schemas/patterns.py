"""Turns a schema's `pattern`, which is about a string's value, into a Lark terminal about its spelling."""

import functools

import llguidance
import regex

from baton.engine.schemas.spellings import (
    ANY_CHARACTER,
    LAST_CODE_POINT,
    Ranges,
    is_plain,
    spell_character,
    spell_unescaped,
)

ANY_STRING = f'/"{ANY_CHARACTER}*"/'

# The pieces of Rust's syntax. A `character` is whatever matches exactly one.
_PIECE = regex.compile(
    r"""
      (?P<flags> \(\? (?P<on>[a-zA-Z]*) (?:-(?P<off>[a-zA-Z]*))? [:)] )
    | (?P<open> \( (?:\?P?<[^>]*>)? )
    | (?P<close> \) )
    | (?P<start> \^ | \\A )
    | (?P<end> \$ | \\z )
    | (?P<bar> \| )
    | (?P<repeat> [*+?] | \{[^}]*\} )
    | (?P<character>
          (?P<set> \[ \^?+ \]?+ (?: \\. | (?&set) | [^\[\]] )*+ \] )
        | \\[pPxuU]\{[^}]*\} | \\[pP]. | \\x.{2} | \\u.{4} | \\U.{8} | \\. | . )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_DEFAULT_FLAGS = frozenset("u")
_REMARK = regex.compile(r"(?:\s|#.*?(?:\\n|$))*")  # what the flag x passes over
_DIALECT = regex.compile(r"\\[xuU]\{(?P<code>\w+)\}|\[:(?P<negation>\^?)(?P<posix>[a-z]+):\]|\\.|(?P<bar>\|)")
_MAY_NAME_UNICODE = regex.compile(r"[^\x00-\x7f]|\\[pPsSuUx]")


@functools.lru_cache(256)
def problem_with(pattern: str) -> str:
    """Empty if it can be enforced. `spell_pattern` takes no others."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"anyOf": [{"pattern": pattern}]})
    limits = llguidance.LLParserLimits(verbose_errors=False)
    if problem := llguidance.LLMatcher.validate_grammar(grammar, limits=limits):
        return problem
    try:
        spell_pattern(pattern)
    except regex.error as error:  # Rust knows a few more of Unicode's properties
        return str(error)
    return ""


@functools.lru_cache(256)
def spell_pattern(pattern: str, escape_plain: bool = True) -> str:
    """Matches a JSON string, with its quotes, in whose value the pattern is found.

    No character is spelled as a bare quote, so the quotes can stand for the anchors. Without `escape_plain`, a
    pattern that only plain strings can match gets no escapes.
    """
    source = llguidance.regex_to_lark(pattern, use_ascii="dw")
    flags = [_DEFAULT_FLAGS]  # for each group that is open
    pieces: list[str | Ranges] = []
    outermost_kinds, position = [], 0
    while piece := _next_piece(source, position, flags[-1]):
        position, kind = piece.end(), piece.lastgroup
        if len(flags) == 1:
            outermost_kinds.append(kind)
        match kind:
            case "flags" | "open":
                changed = (flags[-1] | set(piece["on"] or "")) - set(piece["off"] or "")
                if piece[0].endswith(")"):
                    flags[-1] = changed
                else:
                    flags.append(changed)
                    pieces.append("(?:")
            case "close":
                flags.pop()
                pieces.append(")")
            case "start" | "end":
                pieces.append('"')
            case "character":
                pieces.append(_code_points(piece[0], flags[-1]))
            case _:
                pieces.append(piece[0])
    is_anchored = outermost_kinds[:1] == ["start"] and outermost_kinds[-1] == "end" and "bar" not in outermost_kinds
    is_all_plain = is_anchored and all(isinstance(each, str) or is_plain(each) for each in pieces)
    spell = spell_unescaped if is_all_plain and not escape_plain else spell_character
    spelled = "".join(each if isinstance(each, str) else spell(each) for each in pieces)
    if is_anchored:
        return f"/{spelled}/"
    return f'({ANY_STRING} & /(?:"{ANY_CHARACTER}*)?(?:{spelled})(?:{ANY_CHARACTER}*")?/)'


def repeated_character(pattern: str) -> tuple[str, int] | None:
    """For a pattern such as ^[a-z]+$, the spellings of its character and how many it needs."""
    pieces = list(_PIECE.finditer(llguidance.regex_to_lark(pattern, use_ascii="dw")))
    if [piece.lastgroup for piece in pieces] != ["start", "character", "repeat", "end"] or pieces[2][0] not in "*+":
        return None
    ranges = _code_points(pieces[1][0], _DEFAULT_FLAGS)
    return spell_unescaped(ranges) if is_plain(ranges) else spell_character(ranges), int(pieces[2][0] == "+")


def _next_piece(source: str, position: int, flags: frozenset[str]) -> regex.Match[str] | None:
    remark = _REMARK.match(source, position) if "x" in flags else None
    return _PIECE.match(source, pos=remark.end() if remark else position)


@functools.lru_cache(1 << 12)
def _code_points(character: str, flags: frozenset[str]) -> Ranges:
    """Found by trying every one, since a class may be made of Unicode's properties."""
    if len(character) == 1 and character != "." and "i" not in flags:
        return ((ord(character), ord(character)),)
    options = "".join(flags & set("isx")) + ("" if "u" in flags else "a")
    runs = regex.compile(f"(?V1{options}-f)(?:{_DIALECT.sub(_for_python, character)})+")
    if "i" in flags or _MAY_NAME_UNICODE.search(character):
        return tuple((run.start(), run.end() - 1) for run in runs.finditer(_characters(LAST_CODE_POINT)))
    # Beyond ASCII it matches everything or nothing, so the first character there speaks for all.
    found = ((run.start(), run.end() - 1) for run in runs.finditer(_characters(0x80)))
    return tuple((first, LAST_CODE_POINT if last == 0x80 else last) for first, last in found)


def _for_python(piece: regex.Match[str]) -> str:
    """Where the `regex` package would read a class otherwise than Rust does."""
    if piece["code"]:
        return rf"\U{int(piece['code'], 16):08x}"
    if piece["posix"]:
        return rf"[{piece['negation']}[:{piece['posix']}:]&&[\x00-\x7f]]"
    return r"\|" if piece["bar"] else piece[0]


@functools.cache
def _characters(last: int) -> str:
    return "".join(map(chr, range(last + 1)))
