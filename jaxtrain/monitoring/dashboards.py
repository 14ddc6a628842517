"""Copies of the metrics for TensorBoard and Weights & Biases."""

import contextlib
import importlib.util
import math
import os
import sys
import time
import types
import uuid
from pathlib import Path
from typing import Any

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.files.writing import run_files
from jaxtrain.monitoring import disk
from jaxtrain.monitoring.logged_rows import LoggedRow

TENSORBOARD_FOLDER = "tensorboard"
FLOAT32_MAX = 3.4e38


def scalars_of(row: LoggedRow) -> dict[str, float]:
    numbers = {key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
    busiest = {f"busiest_expert/layer_{layer}": max(load) for layer, load in enumerate(row.get("expert_load", []))}
    scalars = numbers | busiest | {"skipped": float("skipped" in row)}
    return {key: value for key, value in scalars.items() if value is not None and math.isfinite(value)}


class TensorBoard:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        # TensorBoard imports TensorFlow wherever it is installed, which takes seconds, unless this module exists.
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
        # Not EventFileWriter, whose thread meets a full disk with a traceback of its own.
        from tensorboard.summary.writer.record_writer import RecordWriter

        # TensorBoard reads the files in the order of their names.
        self._path = folder / TENSORBOARD_FOLDER / f"events.out.tfevents.{time.time():017.6f}"
        with disk.writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._events = RecordWriter(self._path.open("ab"))
        self._add(0, file_version="brain.Event:2")
        # This hides what an earlier process logged after the step that the run resumes from.
        self._add(resumed_step + 1, session_log={"status": "START"})

    def write(self, row: LoggedRow) -> None:
        values = [
            {"tag": tag.encode(errors="replace").decode(), "simple_value": max(-FLOAT32_MAX, min(value, FLOAT32_MAX))}
            for tag, value in scalars_of(row).items()
        ]
        self._add(row["step"], summary={"value": values})

    def close(self, failed: bool) -> None:
        with contextlib.suppress(OSError):  # A write that failed has been reported, and would only fail again.
            self._events.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        with disk.writing(self._path):
            self._events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
            self._events.flush()  # So that a killed run loses nothing.


class WeightsAndBiases:
    def __init__(self, folder: Path, config: Config) -> None:
        wandb = _import_wandb()
        # One run in the project, however often the job is restarted.
        id_file = folder / run_files.WANDB_ID
        if not id_file.exists():
            with disk.writing(id_file):
                run_files.write(folder, run_files.WANDB_ID, uuid.uuid4().hex[:12].encode())
        try:
            self._run = wandb.init(
                project=config.train.wandb_project,
                id=id_file.read_text().strip(),
                name=os.environ.get("WANDB_NAME") or folder.absolute().name,
                resume=None if _wandb_is_offline() else "allow",
                dir=folder,
                config=config.model_dump(mode="json"),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(f"train.wandb_project: {error}. WANDB_MODE=offline needs no server.") from None
        # W&B drops a row whose own step is not above all earlier ones, as those after a resume may not be.
        self._run.define_metric("*", step_metric="step")

    def write(self, row: LoggedRow) -> None:
        self._run.log(scalars_of(row) | {"step": row["step"]})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def check_wandb(config: Config) -> None:
    """What can be known before the run folder is made, without a network call."""
    if not (project := config.train.wandb_project):
        return
    if not importlib.util.find_spec("wandb"):
        raise InputError("train.wandb_project needs the wandb package. Install jaxtrain with its [wandb] extra.")
    wandb = _import_wandb()
    try:
        settings = wandb.Settings(project=project)
    except (wandb.Error, ValueError) as error:
        raise InputError(f"train.wandb_project={project}: {error}. A name such as my-project would work.") from None
    netrc = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
    has_login = netrc.exists() or {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"} & os.environ.keys()
    if not (has_login or _wandb_is_offline()):
        raise InputError(
            f"train.wandb_project={settings.project} needs a login. Run `wandb login`, or set WANDB_MODE=offline."
        )


def _wandb_is_offline() -> bool:
    return os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")


def _import_wandb() -> Any:
    # The user asked for their metrics to be sent, not for the client's crash reports.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb
