"""What `plan` does with its arguments: a search, a calibration, or predictions for measured runs."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain import planner
from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.writing import profile_file
from jaxtrain.job import user_code
from jaxtrain.planner.calibration.fitting import is_measured
from jaxtrain.planner.calibration.measured import PREDICTED_COLUMNS, trainer_of
from jaxtrain.planner.laws.ladder import Ladder
from jaxtrain.text import to_stderr

DEFAULT_CLUSTER = "h100"
DEFAULT_TOP = 5


@dataclasses.dataclass(frozen=True)
class PlanOutput:
    """One result, for people and for programs."""

    text: str
    document: dict[str, Any]
    found: bool = True
    remark: str | None = None
    """For the error stream, where it does not spoil a CSV."""


def search(
    config: Config,
    run: Sequence[str],
    *,
    mesh: str | None,
    gpus: str | None,
    cluster: str | None,
    top: int | None,
    imports: Sequence[str] = (),
    compiled: int | None = None,
    fit: Ladder | None = None,
) -> PlanOutput:
    """The best layouts for one count of GPUs, or the best for each of several. The arguments are the command's."""
    profile = cluster or config.cluster.profile or DEFAULT_CLUSTER
    hardware = planner.load_cluster(profile)
    axes = None
    if mesh and not config.mesh.auto:
        named = re.findall(r"[a-z]+", mesh.lower())
        axes = {axis: size for axis, size in config.mesh.sizes.items() if axis in named and size > 0}
    counts = _counts(gpus) if gpus is not None else None
    if counts is None and config.mesh.is_concrete and (axes is None or "dp" in axes):
        counts = [config.mesh.devices]
    result: planner.Plan | planner.Scaling
    again = None
    if counts is not None and len(counts) == 1:
        if compiled is not None:
            from jaxtrain.engine import compiled_plans  # Only this needs the step, which is slow to import.

            compiled_plans.check_can_compile(compiled)
            if top is not None and 0 < top < compiled:
                raise InputError(
                    f"--compile {compiled} needs more layouts than --top {top}. --top {compiled} would work."
                )
        plan = planner.plan(
            config, counts[0], hardware, max(DEFAULT_TOP, compiled or 0) if top is None else top, axes=axes, run=run
        )
        result = dataclasses.replace(plan, rows=tuple(_importing(row, imports) for row in plan.rows))
        found = bool(plan.rows)
        if found and compiled:
            again = compiled_plans.compile_best(result, compiled, profile, to_stderr)
    else:
        if top is not None or compiled is not None:
            flag = "--compile" if top is None else "--top"
            raise InputError(f"{flag} has no effect when comparing GPU counts. Give one count, as in --gpus 64.")
        scaling = planner.scaling(config, hardware, counts=counts, axes=axes, run=run)
        rows = (dataclasses.replace(row, best=row.best and _importing(row.best, imports)) for row in scaling.rows)
        result = dataclasses.replace(scaling, rows=tuple(rows))
        found = any(row.best for row in scaling.rows)
    law = planner.suggest_hyperparameters(config, fit=fit)
    text = f"{result}\n\n{law}" if found else str(result)
    document = result.to_json() | {"hyperparameters": dataclasses.asdict(law)}
    if again is None:
        return PlanOutput(text, document, found)
    return PlanOutput(f"{text}\n\n{again}", document | {"compiled": again.to_json()}, again.rows[0].fits)


def _importing(prediction: planner.Prediction, imports: Sequence[str]) -> planner.Prediction:
    """The printed command needs the user's code as much as this one did."""
    return dataclasses.replace(prediction, flags=user_code.flags(imports))


def _counts(text: str) -> list[int]:
    parts = [part.strip() for part in re.split(r",|-|\.\.", text)]
    is_range = "," not in text and len(parts) == 2
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts) or ("-" in text and not is_range):
        raise InputError(f"--gpus {text} is not a count, a list or a range. --gpus 64, 8,64,512 or 8-1024 would work.")
    if re.fullmatch(r"\d{1,3},\d{3}", text.strip()):
        raise InputError(f"--gpus {text} could be one count or two. Write {''.join(parts)} or {', '.join(parts)!r}.")
    counts = sorted(map(int, parts))
    if is_range:
        return sorted({counts[0] << shift for shift in range(32) if counts[0] << shift < counts[1]} | {counts[1]})
    return counts


def calibrate(csv: str, out: str | Path, cluster: str | None, trainer: str | None, encoding: str) -> PlanOutput:
    """Fits the cluster's profile to the runs, and writes it to `out`."""
    path = expand_home(out)
    base, runs = planner.load_cluster(cluster or DEFAULT_CLUSTER), planner.read_runs(csv, encoding)
    if path.exists() and path.samefile(expand_home(csv)):
        raise InputError(f"--out {out} would overwrite the runs. --out cluster.yaml would work.")
    profile_file.check_is_free(path)
    trainer = trainer_of(runs, base, trainer)
    fitted = planner.calibrate(runs, base, trainer, name=path.stem)
    planner.save_cluster(fitted, path)
    before, after = (planner.accuracy(runs, profile, trainer) for profile in (base, fitted))
    scores = {"before": before.to_json(), "after": after.to_json()}
    return PlanOutput(
        f"Wrote {path}, fitted to {after.runs} of {len(runs)} runs of {trainer}.\nBefore: {before}\nAfter: {after}",
        {"out": str(path), "trainer": trainer, **scores, "profile": fitted.model_dump()},
    )


def predict(csv: str, cluster: str | None, trainer: str | None, encoding: str) -> PlanOutput:
    """The runs again, with predictions added."""
    hardware, runs = planner.load_cluster(cluster or DEFAULT_CLUSTER), planner.read_runs(csv, encoding)
    trainer = trainer_of(runs, hardware, trainer)
    pairs = zip(runs, planner.predict_runs(runs, hardware, trainer), strict=True)
    rows = [run.row.cells | dict(zip(PREDICTED_COLUMNS, it or [None] * 3, strict=True)) for run, it in pairs]
    score = f" Against {planner.accuracy(runs, hardware, trainer)}." if any(map(is_measured, runs)) else ""
    return PlanOutput(
        planner.predicted_csv(runs, hardware, trainer).removesuffix("\n"),
        {"cluster": hardware.name, "trainer": trainer, "runs": rows},
        remark=f"Predicted as runs of {trainer} on {hardware.name}.{score}",
    )
