"""Writes dataclasses as canonical text, for digests that different releases must agree on.

repr() will not do, since its text changes when a class or a field is renamed, reordered or added. A `RecordWriter`
states the labels and their order, so the text changes only when a value does.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Writer = Callable[[Any], str]

_ALWAYS_WRITTEN = object()


@dataclass(frozen=True)
class Field:
    """One attribute of a dataclass, as it is written."""

    label: str  # is part of the text, so it never changes
    write: Writer
    attribute: str = ""  # the attribute's present name, if that is no longer the label
    # A new field gives the value under which nothing changes. That value is not written, so old digests still hold.
    omit_if: object = _ALWAYS_WRITTEN

    @property
    def name(self) -> str:
        return self.attribute or self.label


class RecordWriter:
    """A `Writer` for one dataclass. New fields go at the end."""

    def __init__(self, label: str, *fields: Field) -> None:
        self._label = label
        self.fields = fields

    def __call__(self, instance: object) -> str:
        parts = []
        for field in self.fields:
            value = getattr(instance, field.name)
            if value != field.omit_if:
                parts.append(f"{field.label}={field.write(value)}")
        return f"{self._label}({', '.join(parts)})"


def integer(value: int) -> str:
    return str(int(value))


def real(value: float) -> str:
    """Writes the shortest digits that read back as the same float, whether the value was given as 2 or as 2.0."""
    return str(float(value))


def real_or_neutral(value: float) -> str:
    """Writes a factor, offset or cap. 0 and 1, which most models have, get no decimal point."""
    return str(int(value)) if value in (0, 1) else real(value)


def flag(value: bool) -> str:
    return "True" if value else "False"


def word(value: str) -> str:
    """Writes an identifier or a hex digest, neither of which needs escapes."""
    return f"'{value}'"


def optional(write: Writer) -> Writer:
    return lambda value: "None" if value is None else write(value)


def tuple_of(write: Writer) -> Writer:
    def write_tuple(values: Iterable[Any]) -> str:
        parts = [write(value) for value in values]
        return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"

    return write_tuple
