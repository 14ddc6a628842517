"""A sweep's folder. `results.csv` is made again from the list of trials and each trial's own result."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.resuming import KEPT_KEYS
from jaxtrain.config import Config, load_config
from jaxtrain.errors import InputError
from jaxtrain.experiments import ranking
from jaxtrain.experiments.sweep_file import SweepFile, SweepTrial, swept_keys
from jaxtrain.families.registry import blueprint_of
from jaxtrain.files.reading.yaml_file import dump_yaml
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.files.writing import replacing
from jaxtrain.files.writing.run_files import versioned
from jaxtrain.planner import write_csv
from jaxtrain.settings.model import SOURCE_KEYS

TrialRow = dict[str, Any]
# Version 2 adds the ranking, the status `diverged`, and the sizes that a ladder is fitted to.
VERSION = 2
LOG = "log.txt"
FIRST_COLUMNS = (
    *("name", "model", "nodes", "gpus", "dp", "tp", "cp", "pp", "ep", "zero", "micro_batch", "micro_batches"),
    *("seq_len", "recompute", "schedule", "precision"),
)
LAST_COLUMNS = (
    *("status", "rank", "rank_by", "tokens_per_s_per_gpu", "peak_reserved_gib", "mfu", "loss", "eval_loss", "reward"),
    *("eval_reward", "parameters", "tokens", "flops", "lr", "batch_tokens", "wall_time_s"),
    *("predicted_tokens_per_s_per_gpu", "predicted_peak_gib", "predicted_mfu", "predicted_fits", "reason", "folder"),
)
KEYS_WITH_A_COLUMN = frozenset(
    {"gpus", "mesh", "model.preset", "data.seq_len", "parallel.zero", "parallel.schedule"}
    | {"train.micro_batch", "train.recompute", "train.precision"}
)
_MARKS = {
    "results.csv": replacing.starting(",".join(FIRST_COLUMNS).encode()),
    "sweep.json": versioned("gpus_per_node"),
    "result.json": versioned("result"),
    "inputs.json": versioned("inputs"),
    "job.json": versioned("job"),
    "settings.yaml": replacing.starting(rb"(version: \d+\n)?mesh:.*^model:"),
    ".sh": replacing.starting(rb"#!/bin/bash\ntrials=\(.* -m jaxtrain\.experiments\.slurm "),
}


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def index(self) -> Path:
        return self.path / "sweep.json"

    @property
    def results(self) -> Path:
        return self.path / "results.csv"

    def trial(self, key: str) -> Path:
        return self.path / "trials" / key

    def create(self) -> None:
        replacing.check_is_free(self.results, _MARKS[self.results.name])
        make_folder(self.path)
        if self.index.exists():
            read_record(self.index)

    def list_trials(self, trials: list[SweepTrial], predictions: list[TrialRow], file: SweepFile) -> None:
        rank_by = {"rank_by": file.rank_by or ranking.usual_ranking(swept_keys(trials))}
        rows = [_row(it, file.gpus_per_node) | rank_by | more for it, more in zip(trials, predictions, strict=True)]
        write_record(self.index, {"gpus_per_node": file.gpus_per_node, "trials": rows})

    def prepare(self, trial: SweepTrial) -> None:
        """Writes the config that the trial's process will read."""
        folder = self.trial(trial.key)
        if (folder / LOG).exists() and not (folder / "settings.yaml").exists():
            raise replacing.NotOurs(folder / LOG)
        make_folder(folder)
        document = trial.document
        assert trial.config
        for section, _, key in (key.partition(".") for key in trial.config.unset.intersection(KEPT_KEYS)):
            document.get(section, {}).pop(key, None)  # The run settles it, as by the length of its chats.
        if store := document.get("checkpoint", {}).get("store"):  # Or each trial would resume the one before.
            document["checkpoint"]["store"] = f"{store}/{trial.key}"
        replace_file(folder / "settings.yaml", dump_yaml(document))

    def result(self, key: str) -> TrialRow | None:
        path = self.trial(key) / "result.json"
        return read_record(path)["result"] if path.exists() else None

    def forget(self, key: str) -> None:
        replacing.remove_file(self.trial(key) / "result.json", _MARKS["result.json"])

    def record(self, key: str, result: TrialRow, ran: Config | None) -> None:
        """`ran` is the config as the run resolved it, which settles a mesh of -1 or `auto`."""
        layout = layout_columns(ran, read_record(self.index)["gpus_per_node"]) if ran else {}
        sizes = {"batch_tokens": ran.train.global_batch * ran.data.seq_len} if ran else {}
        write_record(self.trial(key) / "result.json", {"result": layout | sizes | result})

    def rows(self) -> list[TrialRow]:
        rows = read_record(self.index)["trials"]
        rows = [row | (self.result(Path(row["folder"]).name) or {}) if "folder" in row else row for row in rows]
        ranks = ranking.ranks(rows, measure_of(rows))
        return [row | {"rank": rank} for row, rank in zip(rows, ranks, strict=True)]

    def write_results(self) -> list[TrialRow]:
        # Slurm jobs end at any time, and the last to write must have read last too.
        with alone(self.path / ".results.lock", wait=True):
            rows = self.rows()
            present = dict.fromkeys(name for row in rows for name in row)
            settings = [name for name in present if name not in FIRST_COLUMNS + LAST_COLUMNS]
            filled = {name for row in rows for name, value in row.items() if value is not None}
            last = [
                it for it in LAST_COLUMNS if it in filled or not it.startswith(("predicted", "reward", "eval_reward"))
            ]
            replace_file(self.results, write_csv([*FIRST_COLUMNS, *settings, *last], map(_rounded, rows)))
        return rows


def measure_of(rows: list[TrialRow]) -> ranking.Measure:
    return ranking.quality_of(rows) if rows[0].get("rank_by") == "loss" else ranking.SPEED


def _rounded(row: TrialRow) -> TrialRow:
    return row | {name: float(f"{row[name]:.7g}") for name in LAST_COLUMNS if isinstance(row.get(name), float)}


def layout_columns(config: Config, gpus_per_node: int) -> TrialRow:
    """The columns that say how a resolved config is laid out."""
    gpus = config.mesh.devices
    return {
        **{"nodes": math.ceil(gpus / gpus_per_node), "gpus": gpus, **config.mesh.sizes, "zero": config.parallel.zero},
        **{"micro_batch": config.micro_batch, "micro_batches": config.micro_batches},
        **{"recompute": config.train.recompute, "schedule": config.parallel.schedule},
        **{"seq_len": config.data.seq_len, "precision": config.train.precision},
    }


def _row(trial: SweepTrial, gpus_per_node: int) -> TrialRow:
    row: TrialRow = {"name": trial.name, "gpus": trial.gpus}
    if trial.gpus:
        row["nodes"] = math.ceil(trial.gpus / gpus_per_node)
    settings = trial.settings
    if config := trial.config:
        row |= {axis: size for axis, size in config.mesh.sizes.items() if size > 0 and not config.mesh.auto}
        row |= {"model": config.model.source_name, "seq_len": config.data.seq_len}
        row |= {"zero": config.parallel.zero, "micro_batch": config.train.micro_batch}
        row |= {"precision": config.train.precision, "parameters": blueprint_of(config.model).parameter_count}
        row |= {"lr": config.optimizer.lr, "batch_tokens": config.train.global_batch * config.data.seq_len}
        if config.mesh.is_concrete and not trial.problem:
            row |= layout_columns(config, gpus_per_node)
        settings = _unusual_settings(config) | settings
    for key, value in settings.items():
        if key not in KEYS_WITH_A_COLUMN and not key.startswith("mesh."):
            row[key] = json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else value
    if trial.problem:
        return row | {"status": "invalid", "reason": trial.problem}
    return row | {"status": "pending", "folder": f"trials/{trial.key}"}


def _unusual_settings(config: Config) -> TrialRow:
    """What else a reader of the CSV needs to predict the run: where it departs from its preset."""
    usual = load_config({"model": {"preset": config.model.preset}}).model_dump(mode="json")
    actual = config.model_dump(mode="json")
    keys = [(section, key) for section in ("model", "parallel") for key in actual[section] if key not in SOURCE_KEYS]
    keys += [("optimizer", "name"), *(("train", key) for key in ("fp8_scaling", "recompute_layers", "offload"))]
    return {
        f"{section}.{key}": actual[section][key]
        for section, key in keys
        if actual[section][key] != usual[section].get(key)
    }


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give --out a folder that you can write to.") from None


def replace_file(path: Path, text: str) -> None:
    replacing.write_file(path, text.encode(), _MARKS[".sh" if path.suffix == ".sh" else path.name])


def write_record(path: Path, content: TrialRow) -> None:
    replace_file(path, json.dumps({"version": VERSION} | content, indent=1))


def read_record(path: Path) -> TrialRow:
    try:
        record = json.loads(path.read_bytes())
        version = record["version"]
    except (IsADirectoryError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{path} is damaged, or is not a sweep's. Move it away, and the sweep will make it again."
        ) from None
    if version not in range(1, VERSION + 1):
        raise InputError(f"{path} has format version {version}, and this release reads {VERSION}. Upgrade jaxtrain.")
    replacing.check_is_free(path, _MARKS[path.name])
    return record
