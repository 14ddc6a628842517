"""The files behind a sweep's trials. A trial is named by their paths, so a change to one would mix unlike results."""

import contextlib
import functools
import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.data.raw.files import MANIFEST, content_digest, find_files
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import SweepFolder, read_record, write_record
from jaxtrain.experiments.sweep_file import Trial
from jaxtrain.files.remote import RemotePath
from jaxtrain.settings.data import SYNTHETIC

# Of each input. Larger files are known by their sizes and by samples.
_READ_BYTES = 16 << 20


def check_and_record(folder: SweepFolder, trials: list[Trial], imports: Sequence[str]) -> None:
    """Refuses to go on if the data, the imported model or the user's code of a finished trial has changed."""
    file, digest = folder.path / "inputs.json", functools.cache(_digest)
    before = read_record(file)["inputs"] if file.exists() else {}
    now = dict(before)
    for trial in trials:
        is_done = (folder.result(trial.key) or {}).get("status") == "ok"
        for kind, name in [*_inputs_of(trial), *(("code", each) for each in imports)]:
            if (found := digest(kind, name)) is None:
                continue
            if is_done and before.get(name, found) != found:
                raise InputError(
                    f"{name} has changed since {trial.name} ran, so the results would not compare. Give a new --out. "
                    f"If the change does not bear on them, delete {file}."
                )
            now[name] = found
    if now != before:
        write_record(file, {"inputs": now})


def _inputs_of(trial: Trial) -> list[tuple[str, str]]:
    assert trial.config
    data, model = trial.config.data, trial.config.model.init_from
    sources = [source.path for source in (*data.train_sources, *data.eval_sources) if source.path != SYNTHETIC]
    return [*(("data", path) for path in sources), *([("model", model)] if model else [])]


def _digest(kind: str, name: str) -> str | None:
    """None if it cannot be read here, which the trial itself reports."""
    with contextlib.suppress(InputError, OSError):
        if files := _files(kind, name):
            budget = _READ_BYTES // len(files)
            parts = [it.version() if isinstance(it, RemotePath) else content_digest(it, budget) for it in files]
            return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
    return None


def _files(kind: str, name: str) -> list[Path]:
    if kind == "model":
        return sorted(Path(name).glob("*.safetensors"))
    if kind == "data":
        return [file.path / MANIFEST if file.format == "store" else file.path for file in find_files([name]).files]
    path = Path(name)
    if not path.is_absolute():  # The name of a module, which has been imported.
        spec = importlib.util.find_spec(name)
        path = Path(spec.origin if spec and spec.origin else name)
    package = path if path.is_dir() else path.parent if path.name == "__init__.py" else None
    return sorted(package.rglob("*.py")) if package else [path]
