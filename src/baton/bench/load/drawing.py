"""Draws a chart with matplotlib, as SVG for the report. The page's CSS colours it, for light and dark themes."""

import io
from xml.dom import minidom

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.bench.load.charts import Chart, Line
from baton.bench.load.table import number

_SIZE_INCHES = (5.5, 3.4)
_TICK_FORMAT = "{x:,.10g}"
_TICK_STEPS = (1, 2, 5, 10)


def as_svg(chart: Chart) -> str:
    """Users' text never goes through matplotlib, which would read $...$ as mathematics. It is added as tooltips."""
    lines = {f"series-{index}": line for index, line in enumerate(chart.lines) if line.points}
    output = io.BytesIO()
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # a user's matplotlibrc must not change the report
        matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 11.5})
        # Each axis ends at the first tick that covers its values.
        matplotlib.rcParams.update({"axes.autolimit_mode": "round_numbers", "axes.xmargin": 0, "axes.ymargin": 0})
        figure = Figure(_SIZE_INCHES, layout="constrained", frameon=False)
        _plot(figure.add_subplot(frame_on=False), chart, lines)
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))

    (svg,) = minidom.parseString(output.getvalue()).getElementsByTagName("svg")
    svg.setAttribute("role", "img")
    svg.setAttribute("aria-label", f"{chart.title}, by {chart.x_title}")
    for group in svg.getElementsByTagName("g"):
        name = group.getAttribute("id")
        if name:
            group.removeAttribute("id")  # every chart on the page has the same ones
        if name in lines:
            _label_series(group, lines[name], chart.marks)
        elif name in ("grid", "limit"):
            group.setAttribute("class", name)
    return svg.toxml()


def _plot(axes: Axes, chart: Chart, lines: dict[str, Line]) -> None:
    """`lines` are keyed by the ids that their SVG groups get."""
    floor = min(chart.positive_values) if chart.is_log else 0  # a logarithmic axis cannot show a zero
    for name, line in lines.items():
        stroke = "dashed" if line.dashed else "solid"
        axes.plot(
            [x for x, _ in line.points],
            [max(y, floor) for _, y in line.points],
            gid=name,
            linestyle="none" if chart.marks == "dots" else stroke,
            linewidth=2,
            marker="none" if chart.marks == "line" else "o",
            markersize=4 if chart.marks == "dots" else 6,
            markeredgewidth=0,
            clip_on=False,
        )
    if chart.limit:
        axes.axhline(chart.limit, gid="limit", linestyle=":", linewidth=1, clip_on=False)
        axes.annotate(
            "limit", (0, chart.limit), (4, -12), xycoords=("axes fraction", "data"), textcoords="offset points"
        )

    axes.update_datalim([(0, floor)])
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
    if chart.is_log:
        axes.set_yscale("log")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.set_xlabel(chart.x_title)
    axes.xaxis.set_major_formatter(_TICK_FORMAT)
    axes.yaxis.set_major_formatter(_TICK_FORMAT)
    axes.minorticks_off()
    axes.tick_params(length=0, pad=6)
    axes.grid(axis="y", gid="grid")


def _label_series(group: minidom.Element, line: Line, marks: str) -> None:
    """Gives a line's SVG group its colour, and tooltips for the line and for each dot."""
    group.setAttribute("class", f"series {marks}")
    group.setAttribute("style", f"color: {line.colour}")
    for dot, (x, y) in zip(group.getElementsByTagName("use"), line.points, strict=False):
        _add_tooltip(dot, f"{line.name}: {number(y)} at {number(x)}")
    _add_tooltip(group, line.name)


def _add_tooltip(element: minidom.Element, text: str) -> None:
    document = minidom.Document()
    title = document.createElement("title")
    title.appendChild(document.createTextNode(text))
    element.appendChild(title)
