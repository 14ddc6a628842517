"""How a run ended (`summary.json`), and the folder of a run that was given none."""

import dataclasses
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any, Literal

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.writing.run_files import SUMMARY
from jaxtrain.monitoring import disk
from jaxtrain.settings import versions
from jaxtrain.text import to_json

FORMAT_VERSION = 3
Status = Literal["finished", "stopped", "diverged"]


@dataclasses.dataclass(frozen=True)
class Summary:
    """The speeds and counts of skipped steps cover only the steps that this process ran."""

    status: Status
    out: Path
    step: int
    total_steps: int
    steps_run: int
    tokens: int
    loss: float | None
    unigram_entropy: float | None
    """The loss of a model that knows only how often each token occurs."""
    eval: dict[str, dict[str, float]]
    saved_step: int | None
    """The step of the newest checkpoint."""
    signal: int | None
    non_finite_steps: int
    empty_steps: int
    tokens_per_s: float | None
    mfu: float | None
    hfu: float | None
    data_wait_fraction: float | None
    time_to_first_step_s: float | None
    wall_time_s: float
    spike_steps: int = 0
    goodput: float | None = None
    """The share of the whole run's wall time, over all its starts, in steps that were kept."""
    time_s: dict[str, float] = dataclasses.field(default_factory=dict)
    """That wall time by its use."""
    layouts_tried: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Under `--mesh auto`: each one's `command`, `planned_step_time_s`, and `step_time_s` or `error`."""

    def save(self) -> None:
        fields = {"version": FORMAT_VERSION, **dataclasses.asdict(self)}
        del fields["out"]  # The folder may be moved.
        disk.replace(self.out / SUMMARY, to_json(fields, indent=2) + "\n")


def read_summary(run: str | Path) -> Summary:
    """Of a run that has ended or stopped. Version 1 has no goodput, and version 2 no layouts."""
    path = expand_home(run) / SUMMARY
    advice = "Training into that folder writes it when the run ends or stops."
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["version"]) > FORMAT_VERSION:
            raise InputError(f"{path} has version {version}; this release reads {FORMAT_VERSION}. Upgrade jaxtrain.")
        names = {field.name for field in dataclasses.fields(Summary)}
        return Summary(out=path.parent, **{name: fields[name] for name in names & fields.keys() - {"out"}})
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged. Delete it. {advice}") from None


def default_folder(config: Config, data_fingerprint: Any) -> Path:
    """`runs/MODEL-HASH`. The same settings and data find their unfinished run again; nothing else does."""
    settings = versions.identity(config, config.model_dump(mode="json", exclude={"cluster"}))
    identity = json.dumps([settings, data_fingerprint], sort_keys=True)
    model = re.sub(r"[^\w.-]+", "-", config.model.preset or Path(config.model.source_name or "model").name)
    name = f"{model}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    folders = (Path("runs") / (name if attempt == 1 else f"{name}-{attempt}") for attempt in itertools.count(1))
    return next(folder for folder in folders if not _has_ended(folder))


def elastic_folder(given: Config, resolved: Config, data_fingerprint: Any) -> Path:
    """Named by the settings as given, so that a restart on other devices finds it.

    Release 0.1.0 named it by the resolved ones, and such a run is found too.
    """
    released = default_folder(resolved, data_fingerprint)
    return released if released.exists() else default_folder(given, data_fingerprint)


def _has_ended(folder: Path) -> bool:
    try:
        return json.loads((folder / SUMMARY).read_bytes())["status"] != "stopped"
    except (OSError, ValueError, KeyError, TypeError):
        return False
