"""Where a compiled step's time goes, by its estimate."""

import re

from jaxtrain.engine.gpu_target import TargetReport
from jaxtrain.errors import InputError
from jaxtrain.viz.layouts.canvas import Canvas
from jaxtrain.viz.picture import BLUE, MUTED, ORANGE, Picture, heading

LEFT, LONGEST, LANE = 440, 340, 20
MOST_LETTERS = 48


def profile(report: TargetReport) -> Picture:
    """The kinds of work and the costliest operations in what `compile_for` returned."""
    if not (estimate := report.estimate):
        raise InputError(f"this step has no estimate to draw. {' '.join(report.notices)}")
    parts = [(part, "", seconds) for part, seconds in estimate.parts.items() if seconds >= 5e-4 * estimate.step_time_s]
    operations = [(it["what"], _source(it["source"]), it["seconds"]) for it in estimate.costliest()]
    canvas, y, pixels = Canvas(), 0, LONGEST / parts[0][2]
    for title, bars, colour in (("By kind of work", parts, BLUE), ("The costliest operations", operations, ORANGE)):
        canvas.label(0, y + 7, title, 12, bold=True)
        for what, source, seconds in bars:
            y += LANE
            canvas.label(0, y + 7, what if len(what) <= MOST_LETTERS else f"{what[: MOST_LETTERS - 1]}…")
            canvas.label(LEFT - 8, y + 7, source, 10, MUTED, "right")
            canvas.box(LEFT, y, max(seconds * pixels, 1), 14, colour, f"{what} {source}".strip())
            canvas.label(
                LEFT + seconds * pixels + 6, y + 7, f"{seconds * 1e3:,.1f} ms · {seconds / estimate.step_time_s:.1%}"
            )
        y += LANE + 12
    speed = (
        f"{estimate.step_time_s:,.3f} s, {estimate.tokens_per_s_per_gpu:,.0f} tokens/s per GPU, MFU {estimate.mfu:.1%}"
    )
    line = f"{speed}. Worked out from the compiled program; nothing has run."
    return canvas.picture(heading(f"Estimated step on {report.devices:,} × {report.target}", line))


def _source(place: str) -> str:
    """Jupyter names a cell's file by a hash."""
    return re.sub(r"^\d{6,}\.py:", "your cell, line ", place)
