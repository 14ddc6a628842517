"""The sweep file, and the trials that it stands for."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from ruamel.yaml.events import ScalarEvent

from jaxtrain.config import Config, MeshShape, load_config, resolve
from jaxtrain.errors import InputError, suggest
from jaxtrain.experiments.ranking import RankBy
from jaxtrain.files.paths import exists, expand_home
from jaxtrain.files.reading.yaml_file import read_yaml, yaml_events
from jaxtrain.objectives.registry import all_objectives
from jaxtrain.settings import versions
from jaxtrain.settings.mesh import AXES
from jaxtrain.settings.messages import describe, fields_of
from jaxtrain.settings.model import SOURCE_KEYS
from jaxtrain.settings.patterns import LR_SCALES, as_factors, parts_of_key
from jaxtrain.settings.section import Positive, Section, Settings, Size

MOST_TRIALS = 20_000
KEYS = frozenset({"name", "gpus", *(f"mesh.{axis}" for axis in AXES), *(key for key, _ in fields_of(Config))})


class SweepFile(Section):
    version: Literal[1, 2] = 2
    base: Any = None
    """What every trial starts from: a config file, settings, or a list of those."""
    runs: list[Settings] | None = None
    """Trials written out one by one."""
    grid: Settings | None = None
    """A list of values for each key; every combination is tried, for each of `runs`."""
    rank_by: RankBy | None = None
    """By default speed if only the layout varies, and otherwise loss."""
    gpus: Size | None = None
    """Devices per trial, unless the trial sets `gpus` itself."""
    gpus_per_node: Size = 8
    timeout_s: Positive | None = None
    """Stop a trial after this long, start-up and compilation included."""
    slurm: dict[str, str | int | bool] | None = None
    """Options for sbatch, by their long names."""
    max_jobs: Size | None = None
    """The most Slurm jobs of one size that run at once."""


@dataclasses.dataclass(frozen=True)
class SweepTrial:
    name: str
    settings: Settings
    """What the grid and the list gave it, by dotted key."""
    config: Config | None
    """Resolved if `gpus` is known. None if the settings contradict each other."""
    gpus: int | None
    """None if the mesh leaves the count to the machine."""
    problem: str | None = None
    platform: str | None = None

    @property
    def document(self) -> Settings:
        """The config for `train`. With `mesh: auto`, a key that is written out would be held fixed."""
        assert self.config
        return self.config.model_dump(mode="json", exclude_unset=self.config.mesh.auto)

    @functools.cached_property
    def key(self) -> str:
        """Names the trial by all of its settings, so that editing the sweep file never mixes up results."""
        assert self.config
        content = json.dumps([versions.identity(self.config, self.document), self.gpus, self.platform], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]


def read_sweep(path: str | Path, platform: str | None = None) -> tuple[SweepFile, list[SweepTrial]]:
    path = expand_home(path)
    document = read_yaml(path)
    _check_meshes_are_whole(path)
    try:
        file = SweepFile.model_validate(document)
        base = _base_layers(file.base, path.parent)
        trials = [_trial(base, settings, file.gpus) for settings in _combinations(file)]
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error, SweepFile)}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if all(trial.problem for trial in trials):
        raise InputError(f"{path}: no trial is valid. The first, {trials[0].name}: {trials[0].problem}")
    return file, [dataclasses.replace(trial, platform=platform) for trial in trials]


def swept_keys(trials: list[SweepTrial]) -> list[str]:
    keys = dict.fromkeys(key for trial in trials for key in trial.settings)
    return [key for key in keys if len({repr(trial.settings.get(key)) for trial in trials}) > 1]


def _check_meshes_are_whole(path: Path) -> None:
    """YAML reads [dp=4, dp=2,tp=2] as three meshes, all of which would run without complaint."""
    axis = re.compile(rf"({'|'.join(AXES)})=-?\d+")
    events: Iterator[Any] = yaml_events(path)
    for first, second in itertools.pairwise(events):
        plain = all(
            isinstance(event, ScalarEvent) and not event.style and axis.fullmatch(event.value)
            for event in (first, second)
        )
        if plain and first.end_mark.index + 1 == second.start_mark.index:
            raise InputError(
                f"{path}, line {first.start_mark.line + 1}: inside brackets, YAML splits a mesh at its comma. "
                f'Put it in quotes: "{first.value},{second.value}".'
            )


def _base_layers(base: Any, folder: Path) -> list[Settings]:
    layers = []
    for part in base if isinstance(base, list) else [base or {}]:
        if isinstance(part, str):
            # As for `train`, a path may start from the working folder; one beside the sweep file comes first.
            beside = folder / expand_home(part)
            part = read_yaml(part if exists(part) and not exists(beside) else beside)
        if not isinstance(part, dict):
            raise InputError(f"base holds {part!r}. Give a config file, or settings such as train.steps: 20.")
        layers.append(_dotted(part))
        if "name" in layers[-1]:
            raise InputError("name in base would be the name of every trial. Give names under runs.")
    return layers


def _combinations(file: SweepFile) -> list[Settings]:
    runs = [_dotted(run) for run in file.runs or [{}]]
    grid = {key: value if isinstance(value, list) else [value] for key, value in _dotted(file.grid or {}).items()}
    if not file.runs and not grid:
        raise InputError("there is neither a grid nor a list of runs. This would work: grid: {parallel.zero: [0, 1]}")
    for key, values in grid.items():
        if not values:
            raise InputError(f"grid lists no value for {key}. Give it one, or leave it out.")
        if key == "name" or any(key in run for run in runs):
            raise InputError(f"{key} cannot be in grid, since it belongs to the entries of runs. Give it there only.")
    if (count := len(runs) * math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise InputError(f"the sweep has {count:,} trials, and the limit is {MOST_TRIALS:,}. Split it into several.")
    combinations = []
    for run, *values in itertools.product(runs, *grid.values()):
        point = dict(zip(grid, values, strict=True))
        label = _label({key: value for key, value in run.items() if key != "name"})
        name = " ".join(filter(None, (str(run.get("name", label)), _label(point))))
        combinations.append(run | point | {"name": name or "base"})
    return combinations


def _dotted(settings: Settings) -> Settings:
    """Opens sections, so that `train: {steps: 20}` and `train.steps: 20` are the same."""
    flat: Settings = {}
    keys = KEYS.union(
        key
        for name, kind in all_objectives().items()
        if kind.settings
        for key, _ in fields_of(kind.settings, f"{name}.")
    )
    for name, value in settings.items():
        is_section = any(key.startswith(f"{name}.") for key in keys) and "." not in str(name)
        if is_section and isinstance(value, dict | None):
            flat |= {f"{name}.{key}": inner for key, inner in (value or {}).items()}
        elif is_section and name != "mesh":
            raise InputError(f"{name} is a section, not a value. Set its keys, as in {name}.KEY: VALUE.")
        else:
            flat[str(name)] = value
    for pattern, factor in as_factors(flat.pop(LR_SCALES)) if isinstance(flat.get(LR_SCALES), dict) else ():
        flat[f"{LR_SCALES}.{pattern}"] = factor
    for key in flat:
        # A family may have model keys of its own, which only `load_config` can judge.
        if key not in keys and not key.startswith(("model.", f"{LR_SCALES}.")):
            same_name = [known for known in keys if known.rpartition(".")[2] == key]
            hint = f"Did you mean {same_name[0]}?" if len(same_name) == 1 else suggest(key, keys)
            raise InputError(f"unknown key {key}. {hint}")
    return flat


def _label(settings: Settings) -> str:
    def word(key: str, value: Any) -> str:
        if key in ("mesh", "model.preset") and isinstance(value, str):
            return value
        value = int(value) if isinstance(value, float) and value.is_integer() else value  # YAML makes 1e9 a float.
        name = key.removeprefix("optimizer.") if key.startswith(LR_SCALES) else key.rpartition(".")[2]
        return f"{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"

    return " ".join(word(key, value) for key, value in settings.items())


def _nested(flat: Settings) -> Settings:
    nested: Settings = {}
    for key, value in flat.items():
        *sections, name = parts_of_key(key)
        if (sections or [name])[0] not in ("mesh", "gpus"):
            target = nested
            for section in sections:
                target[section] = dict(target.get(section) or {})
                target = target[section]
            target[name] = value
    return nested


def _trial(base: list[Settings], settings: Settings, gpus: int | None) -> SweepTrial:
    settings = dict(settings)
    name, layers, config = settings.pop("name"), [*base, settings], None
    mesh: Any = Config.model_fields["mesh"].default
    for layer in layers:
        gpus = layer.get("gpus", gpus)
    if gpus is not None and (type(gpus) is not int or gpus < 1):
        raise InputError(f"gpus={gpus} is not a count of devices. gpus=8 would work.")
    try:
        for layer in layers:
            mesh = MeshShape.parse(layer.get("mesh", mesh))
            if axes := {axis: layer[f"mesh.{axis}"] for axis in AXES if f"mesh.{axis}" in layer}:
                mesh = MeshShape.parse(mesh.sizes | axes)
        # Naming a model drops the model keys before it, so it goes first for those of `base` to apply to it.
        model = {key: value for key, value in settings.items() if key in [f"model.{it}" for it in SOURCE_KEYS]}
        config = load_config(*map(_nested, [model, *layers]), mesh=mesh)
        gpus = gpus or (mesh.devices if mesh.is_concrete else None)
        if not mesh.auto:
            resolved = resolve(config, gpus)
            config = resolved if gpus else config
    except InputError as error:
        return SweepTrial(name, settings, config, gpus, " ".join(str(error).splitlines()))
    return SweepTrial(name, settings, config, gpus)
