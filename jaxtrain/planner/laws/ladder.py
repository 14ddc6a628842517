"""A scaling ladder: a sweep over models and token budgets, and the laws that its best runs follow."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.parallel.traced import flops
from jaxtrain.planner import display
from jaxtrain.planner.calibration.runs import read_table
from jaxtrain.planner.calibration.spreadsheet import Sheet, SheetRow
from jaxtrain.planner.laws.fits import FEWEST_RUNS, FEWEST_VALUES, LossLaw, PowerLaw, fit_loss

# Other batches and padding make a budget's runs differ a little in their tokens.
SAME_BUDGET = 1.15
KNOBS = {"lr": "learning rate", "batch_tokens": "batch"}


def training_flops(config: Config, tokens: float) -> float:
    """As MFU counts them, for full rows."""
    model, length = config.model, config.data.seq_len
    return tokens * flops.model_flops_per_token(model, flops.keys_in_a_full_row(model, length), config.tuning, length)


class LadderRun(NamedTuple):
    parameters: float
    tokens: float
    flops: float
    loss: float
    """Infinite if it diverged."""
    lr: float
    batch_tokens: float


@dataclasses.dataclass(frozen=True)
class Ladder(display.Displayed):
    """A rung is one model on one budget."""

    source: str
    measure: str
    rungs: tuple[LadderRun, ...]
    """The best run of each."""
    loss: LossLaw | None
    laws: dict[str, PowerLaw]
    """Those of `KNOBS` that could be fitted."""
    remarks: tuple[str, ...]
    """What could not, and what would mend that."""

    def blocks(self) -> list[display.Paragraph]:
        lines = [
            f"Fitted to the best {self.measure} of {len(self.rungs)} pairs of a model and a budget, with 95% intervals."
        ]
        if self.loss:
            terms = ", ".join(f"{name} = {it:.3g}" for name, it in self.loss.estimates.items())
            lines.append(
                f"Loss = E + A / parameters^alpha + B / tokens^beta, with {terms}. "
                f"The runs scatter around it by {self.loss.noise:.1%}."
            )
        lines += [f"The best {KNOBS[key]} goes as FLOPs^{it.exponent:.3f}." for key, it in self.laws.items()]
        return [*lines, *self.remarks]


def fit_ladder(path: str | Path, encoding: str = UTF8) -> Ladder:
    """Of a sweep's folder, or its `results.csv`."""
    path = expand_home(path)
    sheet = read_table(path / "results.csv" if path.is_dir() else path, encoding)
    if missing := [it for it in ("parameters", "tokens", "flops", "loss") if it not in sheet.columns]:
        raise InputError(f"{sheet.path} has no column {missing[0]}. Run its sweep again, which trains nothing twice.")
    if ladder := ladder_in(sheet, str(path)):
        return ladder
    raise InputError(
        f"{sheet.path} is no ladder: its finished trials have fewer than {FEWEST_VALUES} different amounts of "
        "compute. Sweep the model's size and train.tokens too."
    )


def ladder_in(sheet: Sheet, source: str) -> Ladder | None:
    ended = [row for row in sheet.rows if row.cells.get("status", "ok") in ("ok", "diverged")]
    finished = [row for row in ended if row.cells.get("status") != "diverged"]
    column = "eval_loss" if all(sheet.number(row, "eval_loss") for row in finished) else "loss"
    runs = [run for row in ended if (run := _run_in(sheet, row, column))]
    return fit_runs(runs, source, "held-out loss" if column == "eval_loss" else "training loss")


def _run_in(sheet: Sheet, row: SheetRow, column: str) -> LadderRun | None:
    columns = "parameters", "tokens", "flops", column, "lr", "batch_tokens"
    numbers = [max(sheet.number(row, it) or 0, 0) for it in columns]
    if row.cells.get("status") == "diverged":
        numbers[3] = math.inf
    return LadderRun(*numbers) if all(numbers[:4]) else None


def fit_runs(runs: Sequence[LadderRun], source: str, measure: str) -> Ladder | None:
    """None if they are no ladder."""
    groups = _by_rung(runs)
    rungs = [min(group, key=lambda it: it.loss) for group in groups]
    if len(_distinct(it.flops for it in rungs)) < FEWEST_VALUES:
        return None
    parameters, tokens, _, losses, *_ = np.array(rungs).T
    remarks, laws, loss = [], {}, None
    is_crossed = (
        abs(np.corrcoef(np.log([parameters, tokens]))[0, 1]) < 0.99 if np.ptp(parameters) * np.ptp(tokens) else False
    )
    if is_crossed and len(rungs) >= FEWEST_RUNS and min(len(set(parameters)), len(_distinct(tokens))) >= FEWEST_VALUES:
        loss = fit_loss(parameters, tokens, losses)
    else:
        remarks.append(
            f"The loss is not fitted. That takes {FEWEST_RUNS} pairs or more, of {FEWEST_VALUES} models and "
            f"{FEWEST_VALUES} values of train.tokens, which do not merely grow together."
        )
    for knob, title in KNOBS.items():
        found = [(best.flops, *it) for best, group in zip(rungs, groups, strict=True) if (it := _optimum(group, knob))]
        if len(_distinct(it[0] for it in found)) >= FEWEST_VALUES:
            compute, values, steps = np.array(found).T
            # A parabola through three noisy points finds an optimum to about a tenth of their spacing.
            laws[knob] = PowerLaw(compute, values, steps.mean() / 10)
        if all(len({getattr(it, knob) for it in group}) == 1 for group in groups):
            remarks.append(f"The {title} was not swept, so it is not fitted.")
        elif len(found) < len(rungs) or knob not in laws:
            outcome = "those are left out of its fit" if knob in laws else "it is not fitted"
            remarks.append(
                f"In {len(rungs) - len(found)} of {len(rungs)} pairs, no {title} was tried on both sides of the best, "
                f"so {outcome}."
            )
    return Ladder(source, measure, tuple(rungs), loss, laws, tuple(remarks))


def _distinct(values: Iterable[float]) -> list[float]:
    """The least of each cluster."""
    kept: list[float] = []
    for value in sorted(values):
        if not kept or value > SAME_BUDGET * kept[-1]:
            kept.append(value)
    return kept


def _by_rung(runs: Sequence[LadderRun]) -> list[list[LadderRun]]:
    """A run that diverged may have ended early. It joins every budget of its model that lacks its settings."""
    finished = [it for it in runs if it.loss < math.inf]
    budgets, groups = _distinct(it.tokens for it in finished), collections.defaultdict(list)
    for run in finished:
        groups[run.parameters, max(it for it in budgets if it <= run.tokens)].append(run)
    for run in (it for it in runs if it.loss == math.inf):
        for (parameters, _), group in groups.items():
            tried = {(it.lr, it.batch_tokens) for it in group}
            if parameters == run.parameters and (run.lr, run.batch_tokens) not in tried:
                group.append(run)
    return [groups[key] for key in sorted(groups)]


def _optimum(group: Sequence[LadderRun], knob: str) -> tuple[float, float] | None:
    """Between the grid's points, and the logarithm of their spacing there. None if the best is at the grid's edge."""
    least: dict[float, float] = {}
    for run in sorted(group, key=lambda it: -it.loss):
        least[getattr(run, knob)] = run.loss
    values = sorted(least.keys() - {0})
    at = min(range(len(values)), key=lambda index: least[values[index]], default=0)
    if not 0 < at < len(values) - 1:
        return None
    logs, losses = np.log(values[at - 1 : at + 2]), [least[it] for it in values[at - 1 : at + 2]]
    curve = np.polyfit(logs - logs[1], losses, 2) if max(losses) < math.inf else np.zeros(3)
    return values[at] * math.exp(-curve[1] / (2 * curve[0]) if curve[0] > 1e-12 else 0), np.ptp(logs) / 2
