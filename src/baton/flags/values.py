"""The types of flags' values. Each parser raises a ValueError whose message is meant for the user."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Choice = TypeVar("Choice", bound=str)

MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")
_HOST_AND_PORT = re.compile(r"(?:[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?")


@dataclass(frozen=True)
class ValueType(Generic[T_co]):
    """If `variadic` or `repeatable` is set, `parse` returns a tuple, and the tuples of all the words are joined."""

    metavar: str
    parse: Callable[[str], T_co]
    choices: tuple[str, ...] = ()
    variadic: bool = False  # the flag takes several words, as in --served-model-name a b
    repeatable: bool = False  # a second use of the flag adds to the first

    def read(self, words: Sequence[str]) -> Any:
        """Converts the words that follow one use of a flag."""
        if not words:
            raise ValueError("expected at least one argument" if self.variadic else "expected one argument")
        parsed: list[Any] = [self.parse(word) for word in words]
        if self.variadic or self.repeatable:
            return tuple(item for items in parsed for item in items)
        if len(parsed) > 1:
            raise ValueError("takes one value, not a list")
        return parsed[0]


def list_of(item: ValueType[T], *, repeatable: bool = True) -> ValueType[Sequence[T]]:
    """Each word after the flag is an item."""
    return ValueType(item.metavar, lambda word: (item.parse(word),), variadic=True, repeatable=repeatable)


def comma_list_of(item: ValueType[T]) -> ValueType[Sequence[T]]:
    """One word holds the items, between commas."""

    def parse(word: str) -> Sequence[T]:
        return [item.parse(part.strip()) for part in word.split(",")]

    return ValueType(f"{item.metavar},...", parse, repeatable=True)


def text(metavar: str) -> ValueType[str]:
    return ValueType(metavar, str)


def one_of(*choices: Choice, **synonyms: str) -> ValueType[Choice]:
    """`synonyms` maps other accepted words to choices."""

    def parse(word: str) -> Choice:
        for choice in choices:
            if choice == synonyms.get(word, word):
                return choice
        listed = ", ".join(f"'{choice}'" for choice in choices)
        raise ValueError(f"invalid choice: {word!r} (choose from {listed})")

    return ValueType("{" + ",".join(choices) + "}", parse, choices)


def whole_number(least: int, most: int = MAX_INT32) -> ValueType[int]:
    def parse(word: str) -> int:
        if not (word.isdecimal() and least <= int(word) <= most):
            raise ValueError(f"{word!r} is not a whole number from {least} to {most}")
        return int(word)

    return ValueType("N", parse)


def any_number(metavar: str, number_class: Callable[[str], T]) -> ValueType[T]:
    """For a number whose range is checked elsewhere. `number_class` is int or float."""

    def parse(word: str) -> T:
        try:
            return number_class(word)
        except ValueError:
            raise ValueError(f"invalid {number_class.__name__} value: {word!r}") from None

    return ValueType(metavar, parse)


def positive(metavar: str) -> ValueType[float]:
    def parse(word: str) -> float:
        with contextlib.suppress(ValueError):
            if 1e-6 <= float(word) <= 1e6:
                return float(word)
        raise ValueError(f"{word!r} is not a number from 0.000001 to 1000000")

    return ValueType(metavar, parse)


def seconds(least: float = 0) -> ValueType[float]:
    def parse(word: str) -> float:
        with contextlib.suppress(ValueError):
            value = float(word.removesuffix("s"))
            if least <= value <= 1_000_000:
                return value
        raise ValueError(f"{word!r} is not a number of seconds from {least:g} to 1000000")

    return ValueType("SECONDS", parse)


def merge_json(weaker: Any, stronger: Any) -> Any:
    """Two objects are merged key by key. In any other case the stronger value wins."""
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {key: merge_json(weaker.get(key), value) for key, value in stronger.items()}


def parse_json(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError as error:
        raise ValueError(f"{word!r} is not JSON: {error}") from error


def _json_object(word: str) -> dict[str, Any]:
    value = parse_json(word)
    if not isinstance(value, dict):
        raise ValueError(f"{word!r} is not a JSON object")
    return value


def _boolean(word: str) -> bool:
    if word.lower() not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError(f"{word!r} is neither true nor false")
    return word.lower() in _TRUE_WORDS


def _share(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(word) <= 1:
            return float(word)
    raise ValueError(f"{word!r} is not a share above 0 and at most 1, such as 0.9")


def _size(word: str) -> int:
    """As in vLLM, k, m and g are powers of 1000, and K, M and G are powers of 1024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", word.replace("_", "")):
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        exponent = ("", "k", "m", "g").index(suffix.lower())
        if total := int(float(number) * base**exponent):
            return total
    raise ValueError(f"{word!r} is not a positive size, such as 4096, 32K or 1.5G")


def _token_count(word: str) -> int:
    return whole_number(1, 1 << 20).parse(str(_size(word)))


def _address(word: str) -> str:
    if not re.fullmatch(r"\S+:\d{1,5}", word) or word.startswith(("http://", "https://")):
        raise ValueError(f"{word!r} is not the HOST:PORT of a gRPC service")
    return word


def _host_and_port(word: str) -> str:
    match = _HOST_AND_PORT.fullmatch(word)
    if not match or (match[1] and not 0 < int(match[1]) < 65536):
        raise ValueError(f"{word!r} is neither HOST nor HOST:PORT; an IPv6 address goes in brackets")
    return word


def _path(word: str) -> Path:
    try:
        return Path(word).expanduser()
    except RuntimeError:  # the path begins with ~name, and no user has that name
        return Path(word)


SWITCH = ValueType("", _boolean)
JSON_OBJECT = ValueType("JSON", _json_object)
SHARE = ValueType("SHARE", _share)
SIZE = ValueType("SIZE", _size)
TOKEN_COUNT = ValueType("N", _token_count)
MILLISECONDS = positive("MS")
PORT = whole_number(0, 65535)
SEED = whole_number(0, MAX_INT64)
ADDRESS = ValueType("HOST:PORT", _address)
HOST_AND_OPTIONAL_PORT = ValueType("HOST[:PORT]", _host_and_port)
FILE = ValueType("FILE", _path)
FOLDER = ValueType("FOLDER", _path)
