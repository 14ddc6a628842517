"""The files behind a sweep's trials. A trial is named by their paths, so a change to one would mix unlike results."""

import contextlib
import functools
import hashlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxtrain.config import Config
from jaxtrain.data.loader.sources import list_source, list_task
from jaxtrain.data.raw.files import MANIFEST, content_digest
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import SweepFolder, read_record, write_record
from jaxtrain.experiments.sweep_file import SweepTrial
from jaxtrain.files.reading.remote import RemotePath
from jaxtrain.settings.data import SYNTHETIC, Source

ListFiles = Callable[[], list[Path]]
# Of each input. Larger files are known by their sizes and by samples.
_READ_BYTES = 16 << 20


def check_and_record(folder: SweepFolder, trials: list[SweepTrial], imports: Sequence[str]) -> None:
    """Refuses to go on if the data, the imported model or the user's code of a finished trial has changed."""
    file = folder.path / "inputs.json"
    before = read_record(file)["inputs"] if file.exists() else {}
    now: dict[str, str | None] = {}
    for trial in trials:
        is_done = (folder.result(trial.key) or {}).get("status") in ("ok", "diverged")
        for name, list_files in _inputs_of(trial, imports):
            if name not in now:
                now[name] = _digest(list_files)
            if is_done and now[name] and before.get(name, now[name]) != now[name]:
                raise InputError(
                    f"{name} has changed since {trial.name} ran, so the results would not compare. Give a new --out. "
                    f"If the change does not bear on them, delete {file}."
                )
    if (known := before | {name: digest for name, digest in now.items() if digest}) != before:
        write_record(file, {"inputs": known})


def _inputs_of(trial: SweepTrial, imports: Sequence[str]) -> Iterator[tuple[str, ListFiles]]:
    config = trial.config
    assert config
    for sources, held_out in ((config.data.train_sources, False), (config.data.eval_sources, True)):
        for source in (source for source in sources if source.path != SYNTHETIC):
            name = f"{source.path} (held out)" if held_out else source.path  # A folder may hold both splits.
            yield name, functools.partial(_data_files, source, config, held_out)
    for task in config.train.tasks:
        yield task.path, functools.partial(_task_files, task, config)
    if model := config.model.init_from:
        yield model, lambda: sorted(Path(model).glob("*.safetensors"))
    for name in imports:
        yield name, functools.partial(_code_files, name)


def _digest(list_files: ListFiles) -> str | None:
    """None if they cannot be read here, which the trial itself reports."""
    with contextlib.suppress(InputError, OSError):
        if files := list_files():
            budget = _READ_BYTES // len(files)
            parts = [it.version() if isinstance(it, RemotePath) else content_digest(it, budget) for it in files]
            return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
    return None


def _data_files(source: Source, config: Config, held_out: bool) -> list[Path]:
    files = list_source(source, config, held_out).files
    return [file.path / MANIFEST if file.format == "store" else file.path for file in files]


def _task_files(task: Source, config: Config) -> list[Path]:
    return [file.path for file in list_task(task, config).files]


def _code_files(name: str) -> list[Path]:
    path = Path(name)
    if not path.is_absolute():  # The name of a module, which has been imported.
        spec = importlib.util.find_spec(name)
        path = Path(spec.origin if spec and spec.origin else name)
    package = path if path.is_dir() else path.parent if path.name == "__init__.py" else None
    return sorted(package.rglob("*.py")) if package else [path]
