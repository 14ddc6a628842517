"""Loss against a swept key, and a ladder's runs against their fitted laws."""

from typing import Any

import altair as alt
import numpy as np

from jaxtrain.experiments.ranking import Measure
from jaxtrain.planner.laws.fits import PowerLaw
from jaxtrain.planner.laws.ladder import KNOBS, Ladder
from jaxtrain.text import amount, as_number
from jaxtrain.viz.picture import BLUE, INK, PALETTE, Picture, Rows, heading, table
from jaxtrain.viz.reports.labels import in_numeric_order
from jaxtrain.viz.reports.run_charts import CROSS

SIZE: dict[str, Any] = {"width": 480, "height": 240}
STAR = "M0,-1L.29,-.4L.95,-.31L.48,.15L.59,.81L0,.5L-.59,.81L-.48,.15L-.95,-.31L-.29,-.4Z"
UNSET = "(not set)"
# How far past the ladder's compute a law is drawn.
REACH = 10


def against(rows: Rows, key: str, lines_by: str | None, measure: Measure, edge: str | None) -> Picture:
    """The chart picks the best trials itself, so a page can filter them."""
    numbers = [as_number(row[key]) for row in rows]
    is_numeric = None not in numbers
    trials = [
        {"row": row["row"], "trial": row["label"], "x": number if is_numeric else _text(key, row[key])}
        | {"line": _text(lines_by, row[lines_by]) if lines_by else ""}
        | {"y": row[measure.column] if row["status"] == "ok" else None, "status": row["outcome"]}
        for row, number in zip(rows, numbers, strict=True)
    ]
    x = _key_axis(key, [it["x"] for it in trials], is_numeric)
    y = alt.Y("y:Q", title=measure.title.capitalize()).scale(zero=False, padding=22, nice=False).axis(tickCount=5)
    lines = sorted({it["line"] for it in trials}, key=_order)
    colour = alt.Color("line:N", title=lines_by).scale(domain=lines, range=list(PALETTE))
    colour = (
        colour.legend(orient="bottom", columns=6, titleOrient="left", titlePadding=14)
        if lines_by
        else colour.legend(None)
    )
    base = table("trials").encode(
        x=x, tooltip=["trial:N", "status:N", alt.Tooltip("y:Q", title=measure.title, format=".4f")]
    )
    order: list[Any] = [alt.SortField("y", "ascending" if measure.sign > 0 else "descending")]
    finished = base.transform_filter("isValid(datum.y)").encode(y=y, description="trial:N")

    def best_of(*fields: str) -> alt.Chart:
        return finished.transform_window(place="row_number()", groupby=list(fields), sort=order).transform_filter(
            "datum.place == 1"
        )

    diverged = base.transform_filter("datum.status == 'diverged'").transform_window(
        place="dense_rank()", groupby=["x"], sort=[alt.SortField("line")]
    )
    drawing = alt.layer(
        best_of("x", "line").mark_line(strokeWidth=1.6, aria=False).encode(color=colour),
        finished.mark_circle(size=30, opacity=0.55).encode(color=colour),
        best_of("line").mark_point(size=110, strokeWidth=1.6, opacity=1).encode(color=colour),
        best_of()
        .mark_point(shape=STAR, size=330, fill="#f5c542", stroke=INK, strokeWidth=1, opacity=1)
        .properties(name="best"),
        diverged.mark_point(
            shape=CROSS, size=60, strokeWidth=2, opacity=1, y=alt.ExprRef("10 * min(datum.place, 8) - 6")
        )
        .encode(color=colour, description="trial:N")
        .properties(name="diverged"),
    )
    key_line = "★ is the best trial" + ", and a ring each line's best" * bool(lines_by) + "."
    key_line += " × diverged." * any(row["status"] == "diverged" for row in rows)
    title = heading(f"{measure.title.capitalize()} against {key}", key_line, *filter(None, [edge]))
    return Picture(drawing.properties(title=title, **SIZE), {"trials": trials})


def _text(key: str, value: Any) -> str:
    if key in ("parameters", "train.tokens") and (number := as_number(value)):
        return amount(round(number))
    return UNSET if value is None else str(value)


def _order(text: Any) -> Any:
    scale = {"k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}.get(text[-1:], 1)
    number = as_number(text[:-1] if scale > 1 else text)
    return (0, number * scale, []) if number is not None else (1, 0, in_numeric_order(text))


def _key_axis(key: str, values: list[Any], is_numeric: bool) -> alt.X:
    if not is_numeric:
        return alt.X("x:O", title=key).scale(domain=sorted(set(values), key=_order)).axis(labelAngle=0, labelLimit=140)
    ticks = sorted(set(values))
    kind: Any = "log" if ticks[0] > 0 and ticks[-1] >= 4 * ticks[0] else "linear"
    x = alt.X("x:Q", title=key).scale(type=kind, domain=[ticks[0], ticks[-1]], nice=False, padding=20)
    return x.axis(values=ticks, format=".3~s" if ticks[-1] >= 1e4 else ".4~g", labelOverlap="greedy")


def of_ladder(ladder: Ladder) -> list[Picture]:
    return [*([loss_law(ladder)] if ladder.loss else []), *(power_law(*it) for it in ladder.laws.items())]


def loss_law(ladder: Ladder) -> Picture:
    assert ladder.loss
    runs = [{"model": amount(round(it.parameters)), "tokens": it.tokens, "loss": it.loss} for it in ladder.rungs]
    tokens = [it.tokens for it in ladder.rungs]
    law = [
        {"model": amount(round(size)), "tokens": budget}
        | dict(zip(("loss", "low", "high"), ladder.loss.loss(size, budget), strict=True))
        for size in sorted({it.parameters for it in ladder.rungs})
        for budget in np.geomspace(min(tokens) / 1.1, 2 * max(tokens), 24).tolist()
    ]
    colour = alt.Color("model:N", title="parameters").legend(
        orient="bottom", columns=6, titleOrient="left", titlePadding=14, symbolOpacity=1
    )
    colour = colour.scale(domain=list(dict.fromkeys(it["model"] for it in law)), range=list(PALETTE))
    x = alt.X("tokens:Q", title="Tokens").scale(type="log", nice=False).axis(format="~s", tickCount=5)
    y = alt.Y("loss:Q", title=ladder.measure.capitalize()).scale(zero=False, nice=False, padding=8).axis(tickCount=5)
    drawing = alt.layer(
        table("law").mark_line(strokeWidth=1.4).encode(x=x, y=y, color=colour),
        table("law").mark_area(opacity=0.14).encode(x=x, y="low:Q", y2="high:Q", color=colour),
        table("runs")
        .mark_circle(size=50, opacity=1)
        .encode(x=x, y=y, color=colour, tooltip=["model:N", "tokens:Q", "loss:Q"]),
    )
    title = heading(
        "Loss by parameters and tokens", "Each dot is a pair's best trial. Lines are the fit, with its 95% band."
    )
    return Picture(drawing.properties(title=title, **SIZE), {"law": law, "runs": runs})


def power_law(knob: str, law: PowerLaw) -> Picture:
    found = [{"flops": flops, "value": it} for flops, it in zip(law.flops.tolist(), law.values.tolist(), strict=True)]
    span = np.geomspace(law.flops.min() / 1.2, REACH * law.flops.max(), 24).tolist()
    line = [{"flops": flops} | law.at(flops)._asdict() for flops in span]
    x = alt.X("flops:Q", title="FLOPs").scale(type="log", nice=False).axis(format="~e", tickCount=4)
    y = alt.Y("value:Q", title="Learning rate" if knob == "lr" else "Tokens a step").scale(
        type="log", nice=False, padding=8
    )
    y = y.axis(format=".2~g" if knob == "lr" else "~s", tickCount=5)
    drawing = alt.layer(
        table("law").mark_line(color=BLUE, strokeWidth=1.4).encode(x=x, y=y),
        table("law").mark_area(color=BLUE, opacity=0.14).encode(x=x, y="low:Q", y2="high:Q"),
        table("optima").mark_circle(size=50, color=INK, opacity=1).encode(x=x, y=y, tooltip=["flops:Q", "value:Q"]),
    )
    title = heading(
        f"The best {KNOBS[knob]} by compute", f"It goes as FLOPs^{law.exponent:.3f}. The band holds 95% of new runs."
    )
    return Picture(drawing.properties(title=title, **SIZE), {"law": line, "optima": found})
