"""Runs as the rows of a table, for a terminal and for the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.bench.load.runs import Distribution, Run


def number(value: float | None) -> str:
    """Writes three significant digits, or all the digits before the point if there are more."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def _percentiles(distribution: Distribution | None) -> list[str]:
    return list(map(number, (distribution.p50, distribution.p90, distribution.p99))) if distribution else ["-"] * 3


def _gaps(run: Run) -> list[str]:
    return [number(run.gap_ms.p99), number(run.gap_ms.max)] if run.gap_ms else ["-"] * 2


def _goodput(run: Run) -> list[str]:
    share = "-" if run.good_requests is None else f"{run.good_requests / max(1, run.answered + run.failed):.0%}"
    return [number(run.goodput_per_s), share]


@dataclass(frozen=True)
class Columns:
    title: str
    headings: Sequence[str]
    cells: Callable[[Run], Sequence[str]]
    brief: bool = True  # whether a terminal has room for them


_PERCENTILES = ("p50", "p90", "p99")
_COLUMNS = [
    Columns("Requests", ("done", "failed", "/s"), lambda r: (str(r.answered), str(r.failed), number(r.requests_per_s))),
    Columns("Tokens/s", ("in", "out"), lambda r: (number(r.prompt_tokens_per_s), number(r.answer_tokens_per_s))),
    Columns("Cached", ("share",), lambda r: ["-" if r.cached_share is None else f"{r.cached_share:.0%}"], brief=False),
    Columns("First token, ms", _PERCENTILES, lambda run: _percentiles(run.first_token_ms)),
    Columns("Inter-token, ms", _PERCENTILES, lambda run: _percentiles(run.inter_token_ms)),
    Columns("Gap, ms", ("p99", "max"), _gaps),
    Columns("Goodput", ("/s", "share"), _goodput),
    Columns(
        "Cost/1M",
        ("out", "all"),
        lambda run: (number(run.cost_per_million_answer_tokens), number(run.cost_per_million_tokens)),
    ),
]


def columns_for(runs: Sequence[Run]) -> list[Columns]:
    return [each for each in _COLUMNS if any(cell != "-" for run in runs for cell in each.cells(run))]


def name_runs(runs: Sequence[Run]) -> list[str]:
    several = len({run.setting.label for run in runs}) > 1
    return [f"{run.setting.label}, {run.setting.load}" if several else run.setting.load for run in runs]


def as_text(runs: Sequence[Run]) -> str:
    names = name_runs(runs)
    blocks = [[name.ljust(max(map(len, ["Load", *names]))) for name in ("", "Load", *names)]]
    for columns in (each for each in columns_for(runs) if each.brief):
        rows = [columns.headings, *map(columns.cells, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [columns.title, *(" ".join(map(str.rjust, row, widths)) for row in rows)]
        blocks.append([line.rjust(max(map(len, lines))) for line in lines])
    remarks = [f"{name}: {remark}" for name, run in zip(names, runs, strict=True) for remark in run.remarks]
    table = [" | ".join(cells) for cells in zip(*blocks, strict=True)]
    return "\n".join([*table, "", *remarks] if remarks else table)
