"""A run's kernels for attention and experts: the fastest that work on every rank, which its folder then remembers."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.checkpoints.store import Store
from jaxtrain.config import Config
from jaxtrain.data import TrainingData
from jaxtrain.engine.kernel_race import Pick, Race
from jaxtrain.job.team import Team
from jaxtrain.kernels import attention_trials, selection
from jaxtrain.kernels.attention import AttentionKernel, Use
from jaxtrain.kernels.grouped_matmul import GroupedMatmul
from jaxtrain.step import expert_choice, expert_trials
from jaxtrain.step.attention_choice import uses_of
from jaxtrain.storage.folder import write_atomically
from jaxtrain.storage.place import Place, read

FILE_NAME = "kernels.json"
ATTENTION, EXPERTS = "attention", "grouped matmul"


@dataclasses.dataclass(frozen=True)
class Choice:
    attention: AttentionKernel
    grouped_matmul: GroupedMatmul
    notices: Sequence[str] = ()
    file: Path | None = None
    """None on the ranks that write nothing, and where there was nothing to choose."""
    picks: dict[str, Pick] = dataclasses.field(default_factory=dict)

    def remember(self) -> None:
        """Call once the folder is this run's."""
        if self.file:
            record = {"version": 2, "kernels": {work: pick._asdict() for work, pick in self.picks.items()}}
            write_atomically(self.file, json.dumps(record).encode() + b"\n")


def choose_kernels(
    config: Config, devices: Sequence[Any], data: TrainingData, usual: GroupedMatmul, folder: Path, team: Team
) -> Choice:
    """Every process must make this call, and all get the same kernels. `usual` is what `experts_for` chose."""
    device, deterministic = devices[0], config.train.deterministic
    if device.platform != "gpu":
        return Choice(selection.choose_attention(config.train.attention, device.platform, [])[0], usual)
    recalled = team.on_first(lambda: _recalled(Store.of_run(folder, config.checkpoint.store).home / FILE_NAME))
    before = {work: Pick(*pick) for work, pick in recalled.items()}

    race = _attention_race(config, device, data, team)
    # A kernel that the user names overrules even a deterministic run's record.
    picks = {ATTENTION: race.pick(before.get(ATTENTION), deterministic and config.train.attention == "auto", team)}
    notices = [*selection.notices(race.failures, picks[ATTENTION].name), *race.notices]

    if config.model.experts:
        kernels = {kernel.name: kernel for kernel in [usual, *expert_choice.rivals_of(usual, config, devices)]}
        race = _expert_race(config, device, kernels, team)
        picks[EXPERTS] = race.pick(before.get(EXPERTS), deterministic, team)
        usual, notices = kernels[picks[EXPERTS].name], [*notices, *race.failures, *race.notices]
    file = None if team.rank else folder / FILE_NAME
    return Choice(selection.build(picks[ATTENTION].name), usual, notices, file, picks)


def _attention_race(config: Config, device: Any, data: TrainingData, team: Team) -> Race:
    uses = uses_of(config)
    names, failures = _usable_everywhere(config.train.attention, uses, float(device.compute_capability), team)
    ids = functools.cache(lambda: _document_ids(config, data))  # Most starts time nothing, and need not read a batch.

    def seconds(name: str) -> float:
        return math.fsum(attention_trials.seconds(selection.build(name), use, ids()) for use in uses)

    fused = [name for name in names if name != selection.PORTABLE]
    return Race(ATTENTION, names, fused, seconds, (device.device_kind, uses), f"train.attention={names[0]}", failures)


def _expert_race(config: Config, device: Any, kernels: dict[str, GroupedMatmul], team: Team) -> Race:
    everyone, products = team.gather(list(kernels)), expert_choice.products_of(config)
    names = [name for name in kernels if all(name in theirs for theirs in everyone)]

    def seconds(name: str) -> float:
        return math.fsum(count * expert_trials.seconds(kernels[name], it) for it, count in products.items())

    return Race(EXPERTS, names, names, seconds, (device.device_kind, products), "train.deterministic=false")


def _usable_everywhere(requested: str, uses: list[Use], capability: float, team: Team) -> tuple[list[str], list[str]]:
    own: list[str] = []
    failures: list[str] = []
    team.agree(lambda: own.extend(selection.usable(requested, "gpu", uses, failures, True, capability)))
    everyone = team.gather([own, failures])
    names = [name for name in own if all(name in theirs for theirs, _ in everyone)]
    return names, list(dict.fromkeys(failure for _, theirs in everyone for failure in theirs))


def _document_ids(config: Config, data: TrainingData) -> np.ndarray:
    """Of the first micro-batch, since short documents slow one kernel more than another."""
    batch = data.plan(1, data.start())
    segments = batch.read(0, min(config.micro_batch, batch.rows))["segments"]
    return np.where(segments > 0, segments, 2**30).astype(np.int32)


def _recalled(file: Place) -> dict[str, list[str]]:
    """Each kind of work's kernel and occasion. The record only spares a choice, so a run can do without it."""
    try:
        record = json.loads(read(file, max_bytes=4096))
        if record["version"] == 1:
            return {ATTENTION: [str(record["attention"]), str(record["occasion"])]}
        return {work: [str(pick[key]) for key in Pick._fields] for work, pick in record["kernels"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
