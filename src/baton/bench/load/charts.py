"""Describes the report's charts of lines and dots. `drawing` turns them into SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_LOG_RATIO = 30  # values further apart than this get a logarithmic axis
_NEAR_ZERO = 1e-6


@dataclass(frozen=True)
class Line:
    name: str
    colour: str  # in CSS
    points: Sequence[tuple[float, float]]
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    lines: Sequence[Line]
    marks: Literal["line", "dots", "both"]
    limit: float | None = None  # is drawn as a horizontal line
    may_be_log: bool = False

    @property
    def has_points(self) -> bool:
        return any(line.points for line in self.lines)

    @property
    def positive_values(self) -> list[float]:
        """The y values that a logarithmic axis can show, the limit included."""
        values = [self.limit or 0, *(y for line in self.lines for _, y in line.points)]
        return [value for value in values if value > _NEAR_ZERO]

    @property
    def is_log(self) -> bool:
        values = self.positive_values
        return self.may_be_log and bool(values) and max(values) > _LOG_RATIO * min(values)
