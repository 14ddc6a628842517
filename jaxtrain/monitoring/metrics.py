"""A step's figures, and `metrics.jsonl`, which holds each logged step once."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config import Config
from jaxtrain.files.writing.replacing import in_own_folder, replacing, unused_name, write_file
from jaxtrain.monitoring import disk
from jaxtrain.monitoring.logged_rows import NON_FINITE, LoggedRow, lines_and_rows, lines_of, row_of
from jaxtrain.monitoring.mending import judge
from jaxtrain.objectives.registry import forwards_of
from jaxtrain.parallel.traced import flops
from jaxtrain.text import to_json

NO_LABELS = "no labelled token"
SPIKE = "gradient spike"
LEFT_OUT = "data.skip_steps"
FIGURES_OF_A_STEP_LEFT_OUT: LoggedRow = {
    "left_out": True,
    "applied": False,
    "loss": math.nan,
    "grad_norm": math.nan,
} | dict.fromkeys(("labels", "tokens", "keys_per_query"), 0)


@dataclasses.dataclass
class Work:
    """What some steps did and cost. Compiling, evaluating and saving are not in it."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0
    data_wait_s: float = 0
    model_flops: float = 0
    hardware_flops: float = 0

    def add(self, config: Config, metrics: dict[str, Any], seconds: float, data_wait_s: float) -> None:
        tokens, keys = int(metrics["tokens"]), float(metrics["keys_per_query"])
        self.steps += 1
        self.tokens += tokens
        self.seconds += seconds
        self.data_wait_s += data_wait_s
        if tokens:
            self.model_flops += tokens * flops.model_flops_per_token(
                config.model, keys, config.tuning, config.data.seq_len
            )
            self.hardware_flops += tokens * _hardware_flops_per_token(config, keys)

    def speed(self, peak_flops: float | None) -> LoggedRow:
        """`peak_flops` is that of all the devices together."""
        return {
            "step_time_s": self.seconds / self.steps,
            "tokens_per_s": self.tokens / self.seconds,
            "mfu": self.model_flops / self.seconds / peak_flops if peak_flops else None,
            "hfu": self.hardware_flops / self.seconds / peak_flops if peak_flops else None,
            "data_wait_s": self.data_wait_s / self.steps,
        }


def _hardware_flops_per_token(config: Config, keys: float) -> float:
    train, length = config.train, config.data.seq_len

    def under(recompute: str) -> float:
        return flops.hardware_flops_per_token(config.model, keys, recompute, config.tuning, length)

    usual = under("none" if train.recompute_layers and train.recompute == "full" else train.recompute)
    if train.recompute_layers:
        usual += min(1, train.recompute_layers * config.mesh.pp / config.model.depth) * (under("full") - usual)
    scorings = forwards_of(config) - 1
    return usual + (scorings and scorings * flops.model_flops_per_token(config.model, keys, length=length) / 3)


def job_peak_flops(config: Config, device: Any) -> float | None:
    """Of all the mesh's devices at the run's precision; None where it is unknown."""
    if config.train.peak_tflops:
        return config.train.peak_tflops * 1e12 * config.mesh.devices
    if device.platform == "cpu":
        return None
    from jaxtrain.planner import cluster_for_device

    cluster = cluster_for_device(device.device_kind)
    peak = cluster.peak_flops(config.train.precision) if cluster else None
    return peak * config.mesh.devices if peak else None


def peak_memory_gib(devices: list[Any]) -> float | None:
    statistics = [device.memory_stats() or {} for device in devices if device.platform != "cpu"]
    return max((each.get("peak_bytes_in_use", 0) for each in statistics), default=0) / 2**30 or None


def skip_reason(metrics: dict[str, Any]) -> str | None:
    if metrics["applied"]:
        return None
    if metrics.get("left_out"):
        return LEFT_OUT
    if metrics.get("spike"):
        return SPIKE
    return NON_FINITE if metrics["labels"] else NO_LABELS


def optional_figures(config: Config, metrics: dict[str, Any]) -> LoggedRow:
    """The keys that only some runs or steps have."""
    row: LoggedRow = {}
    if reason := skip_reason(metrics):
        row["skipped"] = reason
    if config.train.precision == "fp16" and reason != LEFT_OUT:
        row["loss_scale"] = float(metrics["loss_scale"])
    reports = metrics.get("reports", {})
    row |= {name: np.asarray(value).tolist() for name, value in reports.items()}
    row |= {name: float(mean) if metrics["labels"] else None for name, mean in metrics.get("means", {}).items()}
    row |= metrics.get("of_host", {})
    if "expert_load" in reports:
        load = np.asarray(reports["expert_load"], np.float64)
        shares = load / np.maximum(load.sum(axis=-1, keepdims=True), 1e-30)
        row["expert_imbalance"] = float(shares.max() * shares.shape[-1])
        row["expert_load"] = shares.round(6).tolist()
    return row


class MetricsFile:
    """Appends rows, after cutting off those past the step that the run resumes from, and setting damaged ones aside."""

    def __init__(self, path: Path, resumed_step: int, resumed_tokens: int | None = None) -> None:
        """The run has checked that the file is its own."""
        self._path = path
        with disk.writing(path):
            path.open("ab").close()
            verdict = judge(lines_and_rows(path), resumed_step, resumed_tokens)
            self.dropped = verdict.unsaved
            """How many rows were cut off: their steps will be trained again."""
            self.damage = self._set_aside(verdict.damaged) if verdict.damaged else None
            """A sentence that names the damaged lines."""
            if verdict.kept and verdict.kept[-1] >= len(verdict.kept):
                with replacing(path, in_own_folder) as file:
                    file.writelines(self._lines(verdict.kept))
            self._file = path.open("r+b", buffering=0)
        end, last = 0, b"\n"
        for last in self._lines(range(len(verdict.kept))):
            end += len(last)
        self.last: LoggedRow | None = row_of(last)
        self._last_offset = end - len(last)
        self._file.truncate(end)
        self._file.seek(end)
        if not last.endswith(b"\n"):
            self._write(b"\n")

    def _lines(self, numbers: Iterable[int]) -> Iterator[bytes]:
        wanted = set(numbers)
        return (line for number, line in enumerate(lines_of(self._path)) if number in wanted)

    def _set_aside(self, damaged: list[int]) -> str:
        kept = self._path.with_name(unused_name(self._path.parent, f"{self._path.name}.damaged"))
        write_file(kept, b"".join(self._lines(damaged)), in_own_folder)
        shown = ", ".join(str(number + 1) for number in damaged[:5]) + " and more" * (len(damaged) > 5)
        return (
            f"{self._path} is damaged at line{'s' * (len(damaged) > 1)} {shown}, where a step cannot be read or is "
            f"out of order. What stood there is now in {kept.name}, and the other rows stay."
        )

    def write(self, row: LoggedRow) -> None:
        """A second row for the last step takes the first one's place."""
        if self.last and self.last["step"] == row["step"]:
            self._file.seek(self._last_offset)
        self.last, self._last_offset = row, self._file.tell()
        self._write(to_json(row).encode() + b"\n")
        self._file.truncate()

    def _write(self, data: bytes) -> None:
        with disk.writing(self._path):
            while data:
                data = data[self._file.write(data) :]

    def sync(self) -> None:
        """Called before each save, so that no checkpoint is ever ahead of the log."""
        with disk.writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
