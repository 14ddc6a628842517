"""The playbook's views of many runs. The charts pick each group's best run themselves, so a page can filter them."""

import math
from collections import Counter
from typing import Any

import altair as alt

from jaxtrain.viz.picture import FAINT, INK, MUTED, PALETTE, PAPER, Picture, Rows, heading, table

FINISHED = "isValid(datum.speed)"
SCHEME = alt.SchemeParams(name="viridis", extent=[0.92, 0.05])
CROSS = "M-1,-1L1,1M-1,1L1,-1"
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
FASTEST_FIRST: list[Any] = [alt.SortField("speed", "descending")]
MOST_BARS = 12
TOOLTIP = {
    "name": ("run", None),
    "model": ("model", None),
    "gpus": ("GPUs", ","),
    "layout": ("layout", None),
    "outcome": ("status", None),
    "speed": ("tokens/s per GPU", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "memory": ("peak GiB", ".1f"),
    "network": ("network", None),
}
TIP: dict[str, Any] = {"tooltip": "tip:N", "description": "label:N"}


def scatter(rows: Rows) -> Picture:
    """Every run, in a cluster for its model and GPU count, with the fastest in the middle."""
    crowd = max(Counter((row["model"], row["scale"]) for row in rows).values())
    side = min(124, max(84, 930 // len(_scales(rows))))
    spacing = min(0.46 * side / math.sqrt(crowd + 4), 15)
    runs = _ranked().transform_calculate(
        dx=f"{spacing} * sqrt(datum.place == 1 ? 0 : datum.place + 0.6) * cos(datum.place * {GOLDEN_ANGLE})",
        dy=f"{spacing} * sqrt(datum.place == 1 ? 0 : datum.place + 0.6) * sin(datum.place * {GOLDEN_ANGLE})",
    )
    runs = runs.encode(**_grid(rows), **TIP)
    spiral: dict[str, Any] = {"xOffset": alt.ExprRef("datum.dx"), "yOffset": alt.ExprRef("datum.dy")}
    size = alt.Size("share:Q", title=_utilisation_title("share"))
    size = size.scale(domain=[0, 1], range=[4, 3.6 * spacing**2])
    size = size.legend(format=".0%", values=[0.25, 0.5, 1], symbolFillColor=MUTED)
    finished = runs.transform_filter(FINISHED).mark_circle(opacity=1, stroke="white", strokeWidth=0.4, **spiral)
    failed = runs.transform_filter(f"!{FINISHED}").mark_point(
        shape=CROSS, size=min(60, 0.7 * spacing**2), stroke="#9aa5b1", strokeWidth=1, opacity=1, **spiral
    )
    drawing = alt.layer(failed, finished.encode(size=size, color=_utilisation(rows)))
    line = "One marker per run, fastest in the middle. A cross is a run that did not fit or did not finish."
    steps = {"width": alt.Step(side), "height": alt.Step(min(side, max(70, 2.4 * spacing * math.sqrt(crowd + 4))))}
    return Picture(drawing.properties(title=_heading(rows, "Every run", line), **steps), {"runs": rows})


def heat_map(rows: Rows) -> Picture:
    """The fastest layout for each model and GPU count."""
    best = _best().encode(**_grid(rows, lines=False), **TIP)
    finished, failed = best.transform_filter(FINISHED), best.transform_filter(f"!{FINISHED}")
    field, top = _utilisation_field(rows)
    ink = alt.ExprRef(f"datum.{field} > {0.42 * top} ? 'white' : '{INK}'")
    figures = "format(datum.speed, ',.0f') + ' tok/s' + (isValid(datum.mfu) ? ' · ' + format(datum.mfu, '.0%') : '')"
    labelled = finished.transform_calculate(figures=figures)
    cell: dict[str, Any] = {"stroke": "white", "strokeWidth": 3, "cornerRadius": 5}
    side = max(124, 12 + round(6.2 * max(len(row["mesh"]) for row in rows)))
    text: dict[str, Any] = {"fill": ink, "limit": side - 8}
    drawing = alt.layer(
        failed.mark_rect(fill=PAPER, **cell),
        failed.mark_text(fill=MUTED, fontSize=11).encode(text="outcome:N"),
        finished.mark_rect(**cell).encode(color=_utilisation(rows)),
        finished.mark_text(dy=-16, fontSize=12, fontWeight=700, **text).encode(text="mesh:N"),
        finished.mark_text(dy=0, fontSize=11, **text).encode(text="options:N"),
        labelled.mark_text(dy=16, fontSize=11, **text).encode(text="figures:N"),
    )
    line = "The fastest run of each model on each number of GPUs, with its tokens/s per GPU."
    title = _heading(rows, "Best layout", line)
    return Picture(drawing.properties(width=alt.Step(side), height=alt.Step(68), title=title), {"runs": rows})


def scaling(rows: Rows) -> Picture:
    """The best run's throughput against the GPU count, beside its utilisation."""
    counts = sorted({row["gpus"] for row in rows})
    x = alt.X("gpus:Q", title="GPUs").scale(
        type="log", base=2, domain=[counts[0] / 1.25, counts[-1] * 1.25], nice=False
    )
    best = _best().transform_filter(FINISHED).transform_calculate(total="datum.speed * datum.gpus")
    best = best.encode(x=x.axis(values=counts, format=","), color=_by_model(rows), **TIP)
    linear = best.transform_window(start="first_value(speed)", groupby=["model"], sort=[alt.SortField("gpus")])
    linear = linear.transform_calculate(total="datum.start * datum.gpus")
    total = alt.Y("total:Q", title="Tokens/s, all GPUs").scale(type="log", nice=False, padding=14)
    total = total.axis(format="~s", tickCount=4)
    curve: dict[str, Any] = {"point": alt.OverlayMarkDef(size=55), "strokeWidth": 2}
    throughput = alt.layer(
        linear.mark_line(strokeDash=[3, 3], strokeWidth=1, opacity=0.7).encode(y=total),
        best.mark_line(**curve).encode(y=total),
    )
    utilisation = best.mark_line(**curve).encode(y=_utilisation_axis(rows))
    panels = [panel.properties(width=400, height=270) for panel in (throughput, utilisation)]
    line = "The fastest run at each size. Dashes show linear scaling from a model's smallest job."
    return Picture(
        alt.hconcat(*panels, spacing=36, title=_heading(rows, "Scaling", line), usermeta=_needs()), {"runs": rows}
    )


def fastest(rows: Rows) -> Picture:
    """The leading runs as bars."""
    top = _runs().transform_filter(FINISHED).transform_window(place="row_number()", sort=FASTEST_FIRST)
    top = top.transform_filter(f"datum.place <= {MOST_BARS}").transform_calculate(bar="datum.place + ' ' + datum.label")
    names = alt.Axis(
        labelExpr="replace(datum.label, /^\\d+ /, '')", labelLimit=300, labelPadding=6, ticks=False, domain=False
    )
    top = top.encode(
        x=alt.X("speed:Q", title="Tokens/s per GPU").axis(format=",.0f", tickCount=4),
        y=alt.Y("bar:N", title=None, sort=alt.EncodingSortField("place", op="min"), axis=names),
        **TIP,
    )
    drawing = alt.layer(
        top.mark_bar(cornerRadiusEnd=2).encode(color=_by_model(rows).legend(None)),
        top.mark_text(align="left", dx=4, fill=INK).encode(text=alt.Text("speed:Q", format=",.0f")),
    )
    drawing = drawing.properties(
        width=270, height=alt.Step(22), title=_heading(rows, "Fastest runs"), usermeta=_needs()
    )
    return Picture(drawing, {"runs": rows})


def memory_and_speed(rows: Rows) -> Picture:
    points = _runs().transform_filter(f"{FINISHED} && isValid(datum.memory)").mark_circle(size=34, opacity=0.7)
    drawing = points.encode(
        x=alt.X("memory:Q", title="Peak memory per GPU (GiB)").axis(tickCount=8),
        y=_utilisation_axis(rows),
        color=_by_model(rows),
        **TIP,
    )
    drawing = drawing.properties(
        width=310, height=264, title=_heading(rows, "What memory buys"), usermeta=_needs("memory")
    )
    return Picture(drawing, {"runs": rows})


def predicted_and_measured(rows: Rows) -> Picture:
    """How close the planner came, for the runs that have both figures."""
    speeds = [row[key] for row in rows if row["speed"] and row["predicted"] for key in ("speed", "predicted")]
    ends = [min(speeds) / 1.3, max(speeds) * 1.3]
    log = alt.Scale(type="log", domain=ends, nice=False)
    x = alt.X("speed:Q", title="Measured tokens/s per GPU", scale=log).axis(format="~s", tickCount=4)
    y = alt.Y("predicted:Q", title="Predicted", scale=log).axis(format="~s", tickCount=4)
    points = _runs().transform_filter(f"{FINISHED} && isValid(datum.predicted)").mark_circle(size=30, opacity=0.7)
    drawing = alt.layer(
        table("diagonal").mark_line(stroke=FAINT).encode(x=x, y=y),
        points.encode(x=x, y=y, color=_by_model(rows), **TIP),
    ).properties(
        width=300, height=300, title=_heading(rows, "Predicted against measured"), usermeta=_needs("predicted")
    )
    return Picture(drawing, {"runs": rows, "diagonal": [{"speed": end, "predicted": end} for end in ends]})


def _heading(rows: Rows, text: str, *lines: str) -> alt.Title:
    """A picture may be shown without its page, so it says itself when nothing in it was measured."""
    return heading(f"{text} (predicted)" if any(row["status"] == "fits" for row in rows) else text, *lines)


def _needs(*fields: str) -> dict[str, list[str]]:
    """A page hides the chart while its filters leave no finished run with these fields."""
    return {"needs": ["speed", *fields]}


def _runs() -> alt.Chart:
    """With each run's tooltip. A field that is undefined gets no line in it, where a null one would read "null"."""
    lines = []
    for field, (title, pattern) in TOOLTIP.items():
        text = f"format(datum.{field}, {pattern!r})" if pattern else f"datum.{field}"
        lines.append(f"{title!r}: isValid(datum.{field}) ? {text} : datum.absent")
    return table("runs").transform_calculate(tip=f"{{{', '.join(lines)}}}")


def _ranked() -> alt.Chart:
    return _runs().transform_window(place="row_number()", groupby=["model", "scale"], sort=FASTEST_FIRST)


def _best() -> alt.Chart:
    return _ranked().transform_filter("datum.place == 1")


def _models(rows: Rows) -> list[str]:
    return list(dict.fromkeys(row["model"] for row in sorted(rows, key=lambda row: row["parameters"] or 0)))


def _scales(rows: Rows) -> list[str]:
    return list(dict.fromkeys(row["scale"] for row in sorted(rows, key=lambda row: row["gpus"])))


def _grid(rows: Rows, lines: bool = True) -> dict[str, Any]:
    axis: dict[str, Any] = {"ticks": False, "domain": False, "grid": lines, "labelFontSize": 12, "labelPadding": 8}
    x = alt.X("scale:O", title=None).axis(labelAngle=0, labelExpr="split(datum.label, ', ')", **axis)
    y = alt.Y("model:O", title=None).axis(labelColor=INK, **axis)
    return {"x": x.scale(domain=_scales(rows)), "y": y.scale(domain=_models(rows)[::-1])}


def _utilisation_field(rows: Rows) -> tuple[str, float]:
    """MFU and its largest value; or, where a device's peak is unknown, the share of the model's best speed."""
    values = [row["mfu"] for row in rows if row["speed"]]
    return ("mfu", max(values)) if values and None not in values else ("share", 1.0)


def _utilisation_title(field: str) -> list[str]:
    return ["MFU"] if field == "mfu" else ["Tokens/s per GPU, of", "the model's best"]


def _utilisation_axis(rows: Rows) -> alt.Y:
    field, _ = _utilisation_field(rows)
    return alt.Y(f"{field}:Q", title=" ".join(_utilisation_title(field))).axis(format=".0%", tickCount=6)


def _utilisation(rows: Rows) -> alt.Color:
    field, top = _utilisation_field(rows)
    colour = alt.Color(f"{field}:Q", title=_utilisation_title(field), scale=alt.Scale(scheme=SCHEME, domain=[0, top]))
    return colour.legend(format=".0%", gradientLength=min(130, 50 * len(_models(rows))), gradientThickness=12)


def _by_model(rows: Rows) -> alt.Color:
    return alt.Color("model:N", title=None).scale(domain=_models(rows), range=list(PALETTE))
