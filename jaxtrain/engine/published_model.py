"""Lets `evaluate` and `generate` take a Hugging Face model where they take a run's folder."""

import re
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.store import CHECKPOINTS
from jaxtrain.config import Config, load_config
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.huggingface.peft.adapter_config import CONFIG_FILE


def is_published(run: str | Path) -> bool:
    """A model's or an adapter's folder, or what can only be a Hub name: `runs/frist` is a slip if `runs` exists."""
    path = expand_home(run)
    if path.exists():
        return (
            any((path / name).is_file() for name in ("config.json", CONFIG_FILE)) and not (path / CHECKPOINTS).exists()
        )
    return isinstance(run, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", run)) and not path.parent.is_dir()


def published_config(run: str | Path, step: int | None, *settings: Any, mesh: str | None = None) -> Config:
    if step is not None:
        raise InputError(f"--step {step} chooses among a run's checkpoints, but {run} is a Hugging Face model.")
    return load_config({"model": {"init_from": str(run)}}, *settings, mesh=mesh)
