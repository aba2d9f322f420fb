"""Reads traces of requests: Azure's CSV, and Mooncake's JSON lines."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

PIECE_TOKENS = 512
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 24

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_KEYS = ("timestamp", "input_length", "output_length")
_TITLE_LINES = 20  # a CSV's header must be within this many lines


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    answer_tokens: int
    pieces: Sequence[int]  # equal numbers stand for equal runs of PIECE_TOKENS tokens

    def __post_init__(self) -> None:
        if len(self.pieces) * PIECE_TOKENS < self.prompt_tokens:
            raise ValueError(f"{len(self.pieces)} hash ids do not cover {self.prompt_tokens} tokens")

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for piece in self.pieces:
            tokens += [piece] * PIECE_TOKENS
        return tokens[: self.prompt_tokens]


_Fields = tuple[float, int, int, list[int] | None]


def read_trace(path: Path, count: int | None = None) -> list[Arrival]:
    """Returns the file's first `count` requests, sorted by time and starting at 0. Raises only ValueError."""
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
            # Files that were joined together have a byte order mark in the middle.
            lines = ((number, line.strip("\ufeff\r\n ")) for number, line in enumerate(text, 1))
            filled = ((number, line) for number, line in lines if line.strip(',;"\t ') and not line.startswith("#"))
            arrivals = list(itertools.islice(_arrivals(path, filled), count or MAX_REQUESTS + 1))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    if not arrivals:
        raise ValueError(f"{path} holds no requests")
    if len(arrivals) > MAX_REQUESTS:
        raise ValueError(f"{path} holds more than {MAX_REQUESTS:,} requests; take only its first ones")
    arrivals.sort(key=lambda arrival: arrival.at_s)
    return [replace(arrival, at_s=arrival.at_s - arrivals[0].at_s) for arrival in arrivals]


def _arrivals(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Arrival]:
    head = list(itertools.islice(lines, _TITLE_LINES))
    read: Callable[[str], _Fields | None] = _mooncake_line
    if head and not head[0][1].lstrip().startswith("{"):
        headers = ((number, reader) for number, line in head if (reader := _azure_reader(line)))
        header = next(headers, None)
        if not header:
            raise ValueError(
                f"line {head[0][0]} of {path} begins neither Azure's CSV, with the columns {', '.join(_COLUMNS)}, "
                f"nor Mooncake's JSON lines, with {', '.join(_KEYS)} and hash_ids"
            )
        header_number, read = header
        head = [(number, line) for number, line in head if number > header_number]
    new_pieces = itertools.count()
    shared: dict[int, int] = {}  # the piece for each hash id
    for number, line in itertools.chain(head, lines):
        try:
            if fields := read(line):
                at_s, prompt_tokens, answer_tokens, hash_ids = fields
                if hash_ids is None:
                    pieces = list(itertools.islice(new_pieces, -(-prompt_tokens // PIECE_TOKENS)))
                else:
                    pieces = [shared.setdefault(each, next(new_pieces)) for each in hash_ids]
                yield Arrival(at_s, prompt_tokens, answer_tokens, pieces)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {number} of {path}: {error}") from error


def _mooncake_line(line: str) -> _Fields:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"each line must be one whole JSON object ({getattr(error, 'msg', error)})") from error
    if missing := [key for key in _KEYS if not isinstance(row, dict) or row.get(key) is None]:
        raise ValueError(f"it has no {missing[0]}")
    if not re.fullmatch(r"\d{1,18}(\.\d+)?", str(row["timestamp"])):
        raise ValueError(f"timestamp is {row['timestamp']!r:.40}, not a number of milliseconds from 0")
    ids = row.get("hash_ids")
    if ids is not None and not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise ValueError(f"hash_ids is {ids!r:.40}, not a list of whole numbers")
    return float(row["timestamp"]) / 1000, _length(_KEYS[1], row[_KEYS[1]]), _length(_KEYS[2], row[_KEYS[2]]), ids


def _azure_reader(header: str) -> Callable[[str], _Fields | None] | None:
    """Returns a reader for the rows under this line, or None if the line is not a header."""
    delimiter = max(",;\t|", key=header.count)
    wanted = [name.lower() for name in _COLUMNS]

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

    def read(line: str) -> _Fields | None:
        row = cells(line)
        if row == cells(header):  # files that were joined together repeat the header
            return None
        if len(row) <= max(columns) or any(row[len(names) :]):
            raise ValueError(f"it has {len(row)} cells, and the header has {len(names)}")
        time, prompt, answer = (row[column] for column in columns)
        return _seconds(time), _length(_COLUMNS[1], prompt), _length(_COLUMNS[2], answer), None

    names = [re.sub(r"[\W_]", "", name).lower() for name in header.split(delimiter)]
    if not set(wanted) <= set(names):
        return None
    columns = [names.index(name) for name in wanted]
    return read


def _seconds(text: str) -> float:
    """Refuses a bare number, which could be seconds, milliseconds or a spreadsheet's days."""
    if ":" in text:
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"{_COLUMNS[0]} is {text!r:.40}; write it as 2023-11-16 18:15:46.680")


def _length(name: str, value: Any) -> int:
    """1.000 is refused, since it may be a thousand."""
    match = re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", str(value).strip())
    if match and 1 <= int(match[1]) <= MAX_TOKENS:
        return int(match[1])
    raise ValueError(f"{name} is {value!r:.40}, not a whole number from 1 to {MAX_TOKENS} in plain digits")
