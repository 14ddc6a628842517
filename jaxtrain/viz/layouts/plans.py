"""The planner's predictions: where the memory and the time go, and what more GPUs buy."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import altair as alt

from jaxtrain import planner
from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.planner.hardware.profiles import GIB
from jaxtrain.viz.layouts.canvas import Canvas
from jaxtrain.viz.layouts.holdings import layout_of, model_name
from jaxtrain.viz.picture import BLUE, INK, MUTED, ORANGE, PALETTE, RED, Picture, heading, table

LANE, BAR, TOP = 26, 18, 64
EXPOSED = "An axis's time is the part of its communication that compute does not hide."
RECOMPUTE = {
    "none": "No recomputation",
    "selective": "Selective recomputation",
    "widening": "Wide projections too",
    "experts": "Experts too",
    "full": "Full recomputation",
}
MEMORY_COLOURS = {
    "master_weights": "#1f3f6b",
    "optimizer": BLUE,
    "working_weights": "#8fb8de",
    "gradients": "#4e9f5b",
    "activations": ORANGE,
    "buffers": "#f6cb8f",
}
TIME_COLOURS = {"compute": "#52606d", **dict(zip(("dp", "tp", "cp", "pp", "ep"), PALETTE[3:], strict=False))}
TIME_COLOURS |= {"host": "#8fb8de", "idle": "#cbd2d9"}


class Bar(NamedTuple):
    y: float
    parts: dict[str, float]
    note: str
    warning: bool = False


def memory(
    config: Config,
    cluster: str | planner.Cluster = "h100",
    zero: Sequence[int] = (0, 1, 2, 3),
    recompute: Sequence[str] = ("none", "selective", "full"),
) -> Picture:
    """One device's peak memory at each ZeRO stage and level of recomputation."""
    cluster = planner.load_cluster(cluster)
    if not (zero and recompute and set(zero) <= {0, 1, 2, 3} and set(recompute) <= set(RECOMPUTE)):
        raise InputError(f"zero takes a list of stages from 0 to 3, and recompute a list from {', '.join(RECOMPUTE)}.")
    layout_of(config)
    canvas, bars, y = Canvas(), [], float(TOP)
    for level in recompute:
        canvas.label(0, y + 8 + LANE * len(zero) / 2 - LANE / 2, RECOMPUTE[level], 12, bold=True)
        for stage in zero:
            parallel = {"zero": stage} | ({} if stage else {"zero_group": None})
            prediction = planner.predict(config.replace(parallel=parallel, train={"recompute": level}), cluster)
            canvas.label(225, y + BAR / 2, f"ZeRO-{stage}", colour=MUTED, align="right")
            bars.append(_memory_bar(y, prediction))
            y += LANE - 3
        y += 16
    _panel(canvas, 235, 580, bars, MEMORY_COLOURS, "GiB per GPU", cluster.usable_bytes / GIB)
    batch = f"micro-batches of {prediction.config.micro_batch} × {config.data.seq_len:,} tokens"
    line = f"Predicted for jaxtrain on {cluster.name}: {config.train.precision}, {batch}."
    return canvas.picture(heading(f"Memory of {model_name(config)} on {config.mesh}", line))


def compare(configs: Mapping[str, Config], cluster: str | planner.Cluster = "h100") -> Picture:
    """Step time and memory of each config, by its label."""
    if not configs:
        raise InputError('there is nothing to compare. Give configs by label, as in {"ZeRO-3": config}.')
    cluster = planner.load_cluster(cluster)
    for config in configs.values():
        layout_of(config)
    predictions = [planner.predict(config, cluster) for config in configs.values()]
    title = heading("Step time and memory", f"Predicted for jaxtrain on {cluster.name}. {EXPOSED}")
    return _time_and_memory([(label, "") for label in configs], predictions, title)


def plan(ranked: planner.Plan) -> Picture:
    """Step time and memory of the layouts that `planner.plan` ranked."""
    config = ranked.best.config
    labels = [(str(row.config.mesh), _options(row.config)) for row in ranked.rows]
    title = f"Best layouts for {model_name(config)} on {ranked.gpus:,} × {ranked.cluster.name}"
    line = f"Predicted for steps of {config.train.global_batch:,} × {config.data.seq_len:,} tokens. {EXPOSED}"
    return _time_and_memory(labels, ranked.rows, heading(title, line))


def gpu_counts(scaling: planner.Scaling) -> Picture:
    """Days to the token budget, and efficiency, at the counts that `planner.scaling` tried."""
    rows = [
        {"gpus": row.gpus, "days": row.days, "efficiency": row.efficiency, "layout": row.best.summary()}
        for row in scaling.rows
        if row.best
    ]
    if not rows:
        raise InputError("no layout fits on any of these GPU counts. Give larger counts.")
    counts = [row.gpus for row in scaling.rows if row.best]
    log = alt.Scale(type="log", base=2, domain=[counts[0] / 1.4, counts[-1] * 1.4], nice=False)
    base = table("counts").encode(
        x=alt.X("gpus:Q", title="GPUs", scale=log).axis(values=counts, format=",d"), tooltip=["gpus:Q", "layout:N"]
    )
    days = (
        alt.Y("days:Q", title="Days")
        .scale(type="log", nice=False, padding=24)
        .axis(tickCount=3, format=",~r", grid=False)
    )
    efficiency = alt.Y("efficiency:Q", title="Tokens/s per GPU, of the best").scale(domain=[0, 1.1], nice=False)
    panels = [
        alt.layer(
            base.mark_line(color=colour, point=alt.OverlayMarkDef(color=colour, size=55)).encode(y=y),
            base.mark_text(dy=-13, dx=shift, fill=INK).encode(y=y, text=text),
        ).properties(width=390, height=240)
        for y, text, colour, shift in (
            (days, alt.Text("days:Q", format=",.3~r"), BLUE, 9),
            (efficiency.axis(format=".0%", tickCount=6), alt.Text("efficiency:Q", format=".0%"), ORANGE, 0),
        )
    ]
    title = f"How many GPUs for {model_name(scaling.config)} and {scaling.tokens / 1e9:,.6g} billion tokens?"
    line = f"Predicted on {scaling.cluster.name}, with the best layout at each count and the same global batch."
    return Picture(alt.hconcat(*panels, spacing=36, title=heading(title, line)), {"counts": rows})


def _options(config: Config) -> str:
    words = [f"ZeRO-{config.parallel.zero}", f"mb {config.micro_batch}"]
    words += [f"groups of {config.parallel.zero_group}"] * bool(config.parallel.zero_group)
    words += [config.parallel.schedule] * (config.mesh.pp > 1) + [config.parallel.context] * (config.mesh.cp > 1)
    words += [f"{config.train.recomputation} recompute"] * (config.train.recomputation != "none")
    return " · ".join(words + [f"offload {config.train.offload}"] * (config.train.offload != "none"))


def _memory_bar(y: float, prediction: planner.Prediction) -> Bar:
    parts = {part: size * prediction.cluster.memory_scale / GIB for part, size in prediction.memory.items()}
    return Bar(y, parts, f"{prediction.peak_gib:,.1f}", not prediction.fits)


def _time_and_memory(
    labels: list[tuple[str, str]], predictions: Sequence[planner.Prediction], title: alt.Title
) -> Picture:
    canvas, times, sizes = Canvas(), [], []
    left = 14 + max(max(7.2 * len(name), 5.1 * len(detail)) for name, detail in labels)
    pitch = LANE + 6 * any(detail for _, detail in labels)
    for index, ((name, detail), prediction) in enumerate(zip(labels, predictions, strict=True)):
        y = TOP + index * pitch
        canvas.label(0, y + (3 if detail else BAR / 2), name, 12, bold=True)
        canvas.label(0, y + 16, detail, 10, MUTED)
        times.append(Bar(y, prediction.time, f"{prediction.mfu:.1%} MFU"))
        sizes.append(_memory_bar(y, prediction))
    _panel(canvas, left, 300, times, TIME_COLOURS, "Seconds a step", key_columns=4)
    usable = predictions[0].cluster.usable_bytes / GIB
    _panel(canvas, left + 385, 300, sizes, MEMORY_COLOURS, "GiB per GPU", usable, key_columns=3)
    return canvas.picture(title)


def _panel(
    canvas: Canvas,
    left: float,
    width: float,
    bars: list[Bar],
    colours: dict[str, str],
    unit: str,
    limit: float | None = None,
    key_columns: int = 3,
) -> None:
    """Stacked bars with their axis and key."""
    longest = max(limit or 0, *(sum(bar.parts.values()) for bar in bars))
    pixels, top, bottom = width / longest, bars[0].y - 6, bars[-1].y + BAR + 6
    power = 10 ** math.floor(math.log10(longest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if longest / (power * factor) <= 7)
    for tick in range(int(longest / step) + 1):
        canvas.box(left + tick * step * pixels, top, 1, bottom - top, "#e4e7eb")
        canvas.label(left + tick * step * pixels, bottom + 9, f"{tick * step:,g}", colour=MUTED, align="center")
    canvas.label(left + width / 2, bottom + 27, unit, 12, align="center")
    for bar in bars:
        x = left
        for part, value in bar.parts.items():
            canvas.box(x, bar.y, value * pixels, BAR, colours[part], f"{part.replace('_', ' ')}: {value:.3g}")
            x += value * pixels
        # A note steps over the limit's line rather than lie across it.
        if limit and 0 <= left + limit * pixels - x < 10 + 6 * len(bar.note):
            x = left + limit * pixels
        canvas.label(x + 6, bar.y + BAR / 2, bar.note, colour=RED if bar.warning else INK)
    if limit:
        canvas.box(left + limit * pixels, top, 1.5, bottom - top, RED)
        canvas.label(left + limit * pixels, top - 8, f"{limit:.0f} GiB usable", 10, RED, "center")
    used = [part for part in colours if any(bar.parts.get(part) for bar in bars)]
    for index, part in enumerate(used):
        row, column = divmod(index, key_columns)
        canvas.key(left + column * (width + 24) / key_columns, 6 + 18 * row, {part.replace("_", " "): colours[part]})
