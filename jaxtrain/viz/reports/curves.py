"""Runs' metrics against their steps. On a page, `templates/curves.js` gives these charts one zoom and one cursor."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt
import numpy as np

from jaxtrain.monitoring.history import LoggedColumns, held_out_source, thinned
from jaxtrain.monitoring.logged_rows import LoggedRow
from jaxtrain.viz.picture import BLUE, MUTED, PALETTE, PAPER, PURPLE, RED, Picture, Rows, heading, table

MOST_RUNS = 64
# The rows that a page holds of all its runs, and the points that a chart draws of them.
PAGE_ROWS, CHART_POINTS = 32_000, 2_000
MOST_IN_EVERY_LEGEND = 6
# A spike lies this many interquartile ranges above the upper quartile.
FENCE = 6
POINT: dict[str, Any] = {"filled": True, "opacity": 1, "y": alt.ExprRef("scale('y', datum.shown)")}


class Metric(NamedTuple):
    title: str
    axis_format: str
    value_format: str
    from_zero: bool = True
    spiky: bool = False
    sparse: bool = False
    """Logged only now and then, so a step without it is no gap."""
    log: bool = False
    beside: str = "held out"
    """What its further lines are."""


METRICS = {
    "reward": Metric("Reward", "~f", ".4f", from_zero=False),
    "loss": Metric("Loss", ",~f", ".4f", from_zero=False, spiky=True),
    "grad_norm": Metric("Gradient norm, before clipping", ",~f", ".4g", spiky=True),
    "accuracy": Metric("Accuracy", "~%", ".1%", from_zero=False, sparse=True, beside="task"),
    "accuracy_norm": Metric("Accuracy, by likelihood per character", "~%", ".1%", False, sparse=True, beside="task"),
    "exact_match": Metric("Exact matches", "~%", ".1%", from_zero=False, sparse=True, beside="task"),
    "noise_scale": Metric("Gradient noise scale (tokens)", "~s", ".0f", False, sparse=True, log=True, beside=""),
    "tokens_per_s": Metric("Throughput (tokens/s)", "~s", ".0f"),
    "mfu": Metric("Model FLOPs utilisation (MFU)", "~%", ".1%"),
    "lr": Metric("Learning rate", "~e", ".2e"),
    "loss_scale": Metric("Loss scale", "~s", ".0f"),
    "balance_loss": Metric("Balance loss", "~f", ".4f", from_zero=False, spiky=True),
    "mtp_loss": Metric("Loss of multi-token prediction", "~f", ".4f", from_zero=False, spiky=True),
    "reply_length": Metric("Tokens in a reply", "~f", ".1f"),
    "kl": Metric("KL divergence from the first weights", "~g", ".4g"),
    "expert_imbalance": Metric("Busiest expert's load, over an even share", "~f", ".2f"),
}
# The column of the batch in use, which is drawn beside the noise scale.
BATCH = "batch/noise_scale"
SUBTITLES = {
    "noise_scale": [
        "A batch far above it wastes tokens. One far below it could grow, and take fewer steps.",
        "Each point pools a measurement with its neighbours.",
    ]
}


class Event(NamedTuple):
    """It happened after `step`."""

    step: int
    label: str
    text: str
    changes_mesh: bool = False
    is_fault: bool = False
    length: int = 0
    """The further steps that it lasted."""


@dataclasses.dataclass(frozen=True)
class Series:
    """One run on a page."""

    row: int
    """Its row in the page's table."""
    name: str
    columns: LoggedColumns
    offset: int = 0
    """Where its step 0 lies on the shared axis: a branch goes on from its parent."""
    events: Sequence[Event] = ()
    diverged: bool = False
    """Then it does not set a scale that it shares with others."""


def rows_for_each(runs: int) -> int:
    return PAGE_ROWS // runs


def for_page(runs: Sequence[Series]) -> Rows:
    """All that the page knows of each run. Zooming draws from this."""
    return [
        {
            "row": run.row,
            "name": name,
            "colour": colour,
            "offset": run.offset,
            "diverged": run.diverged,
            "steps": _steps(run, run.columns),
            "values": {key: _rounded(values) for key, values in run.columns.items() if _is_drawn(key, values)},
            "sources": {key: source for key in run.columns if (source := _source_of(key))},
            "events": _events(run, len(runs)),
        }
        for run, (name, colour) in zip(runs, _colours(runs).items(), strict=True)
    ]


def curve(runs: Sequence[Series], key: str, *lines: str, is_main: bool = True) -> Picture | None:
    """None if no run logged a finite value for this key. A main curve is twice as wide."""
    metric = METRICS.get(key) or Metric(key, "~g", ".4g", from_zero=False, sparse=True)
    tables = {
        "points": _points(runs, key, metric.sparse),
        "events": [event for run in runs for event in _events(run, len(runs))],
    }
    if all(point["value"] is None for point in tables["points"]):
        return None
    steps = [step for run in runs for step in _steps(run, run.columns)]
    span = [min(steps + [event["step"] for event in tables["events"]]), max(steps)]
    x = alt.X("step:Q", title="Step").scale(domain=alt.ExprRef("span"), nice=False)
    x = x.axis(format=",d", tickMinStep=1, tickCount=10 if is_main else 6)
    y = (
        alt.Y("shown:Q", title=None).scale(type="log", nice=False, padding=10)
        if metric.log
        else alt.Y("shown:Q", title=None).scale(zero=metric.from_zero, nice=not metric.spiky)
    )
    y = y.axis(format=metric.axis_format, tickCount=5, minExtent=44, labelExpr="datum.value ? datum.label : '0'")
    points, colour = _below_the_ceiling(metric).encode(x=x), _by_run(runs, is_main)
    # The line alone sets the scale, so it runs unseen through the held-out losses too.
    seen = alt.ExprRef(f"isValid(datum.source) ? {0.45 * metric.sparse} : 0.9")
    line = points.mark_line(strokeWidth=1.3, strokeOpacity=seen, invalid="break-paths-filter-domains", aria=False)
    drawn = points.transform_filter("isValid(datum.value)").encode(color=colour)
    dots = drawn.transform_filter("datum.count < 60 && !isValid(datum.source)")
    spikes = drawn.transform_filter("datum.value > datum.shown").properties(name="spikes")
    layers = [
        *_event_marks(x),
        line.encode(y=y, color=colour, detail="source:N"),
        dots.mark_point(size=18, **POINT),
        spikes.mark_point(shape="triangle-up", size=70, **POINT),
    ]
    if sources := sorted({point["source"] for point in tables["points"]} - {None}):
        layers.append(_held_out_marks(drawn if len(runs) > 1 else points, sources, metric.beside))
    settings = {"span": span, "names": list(_colours(runs)), "whole": False}
    drawing = alt.layer(
        *layers,
        params=[alt.param(name, value).param for name, value in settings.items()],
        width=1090 if is_main else 495,
        height=230 if is_main else 160,
        title=heading(metric.title, *lines, *SUBTITLES.get(key, ())),
        usermeta={"curve": {"key": key, "format": metric.value_format, "points": CHART_POINTS} | metric._asdict()},
    )
    return Picture(drawing, tables)


def expert_load(row: LoggedRow) -> Picture:
    """How a step's tokens were routed."""
    cells = [
        {"layer": layer, "expert": expert, "load": share and round(share * len(shares), 3)}
        for layer, shares in enumerate(row["expert_load"])
        for expert, share in enumerate(shares)
    ]
    scale = alt.Scale(domain=[0, 1, 2], range=[BLUE, PAPER, RED], clamp=True, interpolate="rgb")
    drawing = table("load").mark_rect().encode(
        x=alt.X("expert:O", title="Expert").axis(labelAngle=0, labelOverlap=True, ticks=False),
        y=alt.Y("layer:O", title="Layer with experts").axis(labelOverlap=True, ticks=False),
        color=alt.Color("load:Q", title=None, scale=scale).legend(gradientThickness=12),
        tooltip=["layer:O", "expert:O", "load:Q"],
    )  # fmt: skip
    title = heading(f"Expert load at step {row['step']:,}, over an even share")
    return Picture(drawing.properties(width=450, height=160, title=title), {"load": cells})


def _below_the_ceiling(metric: Metric) -> alt.Chart:
    """Adds `shown`, which is `value` unless that is a spike, and spikes would take over half of the chart's height."""
    points = table("points").transform_joinaggregate(
        q1="q1(value)", q3="q3(value)", top="max(value)", count="count()", groupby=["name", "source"]
    )
    fence = f"datum.q3 > datum.q1 ? min(datum.top, datum.q3 + {FENCE} * (datum.q3 - datum.q1)) : datum.top"
    points = points.transform_calculate(fence=fence if metric.spiky else "datum.top")
    points = points.transform_calculate(sound="datum.diverged ? null : datum.fence")
    points = points.transform_joinaggregate(
        of_all="max(fence)", of_sound="max(sound)", lowest="min(value)", highest="max(value)"
    ).transform_calculate(ceiling="isValid(datum.of_sound) ? datum.of_sound : datum.of_all")
    floor = "0" if metric.from_zero else "datum.lowest"
    cuts = f"!whole && isValid(datum.value) && datum.highest - {floor} > 2 * (datum.ceiling - {floor})"
    return points.transform_calculate(shown=f"{cuts} ? min(datum.value, datum.ceiling) : datum.value")


def _by_run(runs: Sequence[Series], is_main: bool) -> alt.Color:
    colours = _colours(runs)
    colour = alt.Color("name:N", title=None).scale(domain=list(colours), range=list(colours.values()))
    if len(runs) == 1 or (len(runs) > MOST_IN_EVERY_LEGEND and not is_main):
        return colour.legend(None)
    room: dict[str, Any] = {"columns": 4, "labelLimit": 240} if is_main else {"columns": 3, "labelLimit": 140}
    lines: dict[str, Any] = {"symbolType": "stroke", "symbolStrokeWidth": 3, "symbolLimit": len(PALETTE)}
    return colour.legend(orient="bottom", values=alt.ExprRef("names"), **room, **lines)


def _held_out_marks(points: alt.Chart, sources: list[str], beside: str) -> alt.Chart:
    legend = alt.Legend(title=f"{beside.capitalize()}:" if beside else None, orient="bottom", titleOrient="left")
    shape = alt.Shape("source:N", legend=legend).scale(
        domain=sources, range=["diamond", "square", "cross", "circle", "triangle-down"]
    )
    held_out = points.transform_filter("isValid(datum.source)").encode(shape=shape)
    return held_out.mark_point(size=90, stroke="white", strokeWidth=0.8, color=PALETTE[1], **POINT)


def _event_marks(x: alt.X) -> list[alt.Chart]:
    events = table("events").encode(x=x)
    ink = alt.ExprRef(f"datum.is_fault ? '{RED}' : datum.changes_mesh ? '{PURPLE}' : '{MUTED}'")
    rules = events.mark_rule(stroke=ink, strokeDash=alt.ExprRef("datum.changes_mesh ? [1, 0] : [4, 3]")).properties(
        name="events"
    )
    # A label needs room before the next one.
    room = "(datum.next - datum.step) * width / (span[1] - span[0])"
    spaced = events.transform_window(next="lead(step)", sort=[alt.SortField("step")])
    spaced = spaced.transform_filter(f"!isValid(datum.next) || {room} > 6 * length(datum.label) + 6")
    labels = spaced.mark_text(
        align="left", baseline="bottom", dx=-1, dy=-8, fontSize=10, fill=ink, aria=False, limit=200
    )
    lasting = events.transform_filter("datum.length").transform_calculate(end="min(datum.step + datum.length, span[1])")
    return [
        lasting.mark_rect(fill=RED, opacity=0.07, aria=False).encode(x2="end:Q"),
        rules.encode(description="text:N"),
        labels.encode(y=alt.value(0), text="label:N"),
    ]


def _source_of(column: str) -> str | None:
    return "the batch in use" if column == BATCH else held_out_source(column)


def _points(runs: Sequence[Series], key: str, sparse: bool) -> Rows:
    """For a picture by itself, which has no page to draw from."""
    points = []
    for run, name in zip(runs, _colours(runs), strict=True):
        for column, values in run.columns.items():
            source = _source_of(column) if column.endswith(f"/{key}") else None
            if column == key or source:
                rows = ~np.isnan(values) if source or sparse else slice(None)
                if not len(steps := run.columns["step"][rows]):
                    continue
                kept, _ = thinned({"step": steps, "value": values[rows]}, CHART_POINTS // len(runs))
                pairs = zip(_steps(run, kept), _rounded(kept["value"]), strict=True)
                line = {"name": name, "source": source, "diverged": run.diverged}
                points += [line | {"step": step, "value": value} for step, value in pairs]
    return points


def _colours(runs: Sequence[Series]) -> dict[str, str]:
    """By each run's name, which gets a number if it is taken."""
    colours: dict[str, str] = {}
    for index, run in enumerate(runs):
        colours[f"{run.name} ({index + 1})" if run.name in colours else run.name] = PALETTE[index % len(PALETTE)]
    return colours


def _is_drawn(key: str, values: np.ndarray) -> bool:
    return key != "step" and not np.isnan(values).all()


def _steps(run: Series, columns: LoggedColumns) -> list[int]:
    return (columns["step"].astype(int) + run.offset).tolist()


def _events(run: Series, among: int) -> Rows:
    whose = f"{run.name}: " * (among > 1)
    return [
        it._replace(step=it.step + run.offset, label=whose + it.label, text=f"{run.name} {it.text}")._asdict()
        for it in run.events
    ]


def _rounded(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else float(f"{value:.7g}") for value in values.tolist()]
