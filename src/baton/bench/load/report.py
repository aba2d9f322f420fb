"""One HTML file that shows runs side by side. It has no scripts, and fetches nothing."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from baton.bench.load.charts import Chart, Line
from baton.bench.load.runs import Run
from baton.bench.load.table import columns_for, name_runs, number

_HUES = (250, 45, 160, 330, 95, 205, 290, 15)
_DOTS_PER_RUN = 400
_LATENCIES = {"first_token": "First token", "inter_token": "Inter-token"}
_RATES = {
    "answer_tokens_per_s": "Answer tokens a second",
    "requests_per_s": "Requests answered a second",
    "goodput_per_s": "Goodput, requests a second",
}


@dataclass(frozen=True)
class _ColouredRun:
    run: Run
    name: str
    colour: str
    sweep_colour: str


@dataclass(frozen=True)
class _Bars:
    title: str
    rows: Sequence[tuple[_ColouredRun, Sequence[float]]]  # a value, and perhaps a larger one to draw behind it

    @property
    def most(self) -> float:
        return max(values[-1] for _, values in self.rows) or 1


def as_html(runs: Sequence[Run]) -> str:
    from baton.bench.load.drawing import as_svg  # matplotlib is slow to import, and most runs write no report

    shown = _colour(runs)
    sweeps: dict[str, list[_ColouredRun]] = {}
    for each in shown:
        sweeps.setdefault(each.run.setting.label, []).append(each)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "tick": lambda value: f"{value:,.10g}"}
    return environment.from_string((files("baton.bench.load") / "report.html").read_text("utf-8")).render(
        as_svg=as_svg,
        shown=shown,
        sweeps=sweeps,
        columns=columns_for(runs),
        bars=[bars for bars in _bars(shown) if bars.rows],
        sweep_charts=[chart for chart in _sweep_charts(sweeps) if chart.has_points],
        run_charts=[chart for chart in _run_charts(shown) if chart.has_points],
    )


def _colour(runs: Sequence[Run]) -> list[_ColouredRun]:
    """With several sweeps, each has a hue and its runs get darker in turn. With one sweep, each run has a hue."""
    labels = [run.setting.label for run in runs]
    sweep_hues = dict(zip(dict.fromkeys(labels), itertools.cycle(_HUES)))
    shown = []
    for index, (run, name, label) in enumerate(zip(runs, name_runs(runs), labels, strict=True)):
        if len(sweep_hues) > 1:
            depth = (labels[:index].count(label) + 0.5) / labels.count(label)
            colour = _css_colour(sweep_hues[label], lightness=0.84 - 0.44 * depth)
        else:
            colour = _css_colour(_HUES[index % len(_HUES)])
        shown.append(_ColouredRun(run, name, colour, _css_colour(sweep_hues[label])))
    return shown


def _css_colour(hue: int, lightness: float = 0.62) -> str:
    return f"oklch({lightness:.2f} 0.15 {hue})"


def _limit(shown: Iterable[_ColouredRun], latency: str) -> float | None:
    """Returns the limit on a latency, if all the runs have the same one."""
    limits = {getattr(each.run.setting, f"{latency}_limit_ms", None) for each in shown}
    return limits.pop() if len(limits) == 1 else None


def _bars(shown: Sequence[_ColouredRun]) -> Iterable[_Bars]:
    for field, title in (_RATES | {"cost_per_million_answer_tokens": "Cost of a million answer tokens"}).items():
        yield _Bars(title, [(each, [value]) for each in shown if (value := getattr(each.run, field)) is not None])
    for latency, title in _LATENCIES.items():
        distributions = ((each, getattr(each.run, f"{latency}_ms")) for each in shown)
        yield _Bars(f"{title}, ms: p50 and p99", [(each, [s.p50, s.p99]) for each, s in distributions if s])


def _sweep_charts(sweeps: dict[str, list[_ColouredRun]]) -> Iterable[Chart]:
    """Yields charts against the rate and against the concurrency, for whichever of the two a sweep varies."""
    for swept, other, x_title in (
        ("rate", "concurrency", "offered requests a second"),
        ("concurrency", "rate", "requests at once"),
    ):
        series: dict[tuple[str, float], list[_ColouredRun]] = {}
        for each in itertools.chain(*sweeps.values()):
            setting = each.run.setting
            if getattr(setting, swept):
                series.setdefault((setting.label, getattr(setting, other)), []).append(each)
        if any(len({getattr(each.run.setting, swept) for each in line}) > 1 for line in series.values()):
            yield from _against(swept, x_title, list(series.values()))


def _against(swept: str, x_title: str, series: Sequence[Sequence[_ColouredRun]]) -> Iterable[Chart]:
    def lines(field: str, pick: Callable[..., float] = float, dashed: bool = False) -> Iterable[Line]:
        for line in series:
            figures = ((getattr(each.run.setting, swept), getattr(each.run, field)) for each in line)
            points = sorted((x, pick(figure)) for x, figure in figures if figure is not None)
            yield Line(line[0].run.setting.label, line[0].sweep_colour, points, dashed)

    has_goodput = any(line.points for line in lines("goodput_per_s"))
    field = "goodput_per_s" if has_goodput else "answer_tokens_per_s"
    yield Chart(_RATES[field], x_title, list(lines(field)), "both")
    for latency, title in _LATENCIES.items():
        both = [*lines(f"{latency}_ms", lambda s: s.p50), *lines(f"{latency}_ms", lambda s: s.p99, dashed=True)]
        limit = _limit(itertools.chain(*series), latency)
        yield Chart(f"{title}, ms: p50, and p99 dashed", x_title, both, "both", limit, may_be_log=True)


def _run_charts(shown: Sequence[_ColouredRun]) -> Iterable[Chart]:
    for latency, title in (_LATENCIES | {"gap": "Gap between messages"}).items():
        distributions = ((each, getattr(each.run, f"{latency}_ms")) for each in shown)
        lines = [Line(each.name, each.colour, list(enumerate(s.percentiles))[1:]) for each, s in distributions if s]
        yield Chart(f"{title}, ms", "percentile", lines, "line", _limit(shown, latency), may_be_log=True)
    for latency, title in (_LATENCIES | {"whole": "Whole answer"}).items():
        lines = []
        for each in shown:
            records = each.run.records[:: 1 + len(each.run.records) // _DOTS_PER_RUN]
            points = [(r.due_s, value) for r in records if (value := getattr(r, f"{latency}_ms")) is not None]
            lines.append(Line(each.name, each.colour, points))
        limit = _limit(shown, latency)
        yield Chart(f"{title} of each request, ms", "seconds into the run", lines, "dots", limit, may_be_log=True)
