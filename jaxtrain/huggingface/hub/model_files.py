"""Finds the files of a Hugging Face model, in a folder or under a name on the Hub."""

import re
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.huggingface.hub import cache

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def is_at_hand(source: str | None) -> bool:
    """Whether a saved `model.init_from` is still a folder, or a name whose weights have been downloaded."""
    if not source or expand_home(source).is_absolute():
        return bool(source and expand_home(source).is_dir())
    return Path(source).is_dir() or (
        "/" in source and any(cache.is_cached(source, it) for it in (SINGLE_FILE, INDEX_FILE))
    )


def find_file(source: str, name: str, *, optional: bool = False) -> Path | None:
    """A model's file on this machine, or None if the model has none. Only a name that is not cached is fetched.

    An `optional` file also counts as absent if it is not cached and the Hub is out of reach.
    """
    folder = expand_home(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise InputError(f"model.init_from={source} is a file. Give its folder: model.init_from={folder.parent}.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or folder.parent.is_dir():
        raise InputError(
            f"model.init_from={source}: no such folder. Give a folder that holds config.json, or a name on the "
            "Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    try:
        return (cache.fetch_optional if optional else cache.fetch)(source, name)
    except cache.HubError as error:
        raise InputError(
            f"model.init_from={source} is not a folder, and its {name} could not be fetched from the Hugging Face "
            f"Hub: {error}\nCheck the name, run `hf auth login` for a gated model, or give a folder. "
            f"`hf download {source}` fetches all of its latest version, which then works offline."
        ) from None


def find_either(source: str, first: str, second: str) -> Path | None:
    """One of a file's two forms. A form that is cached spares asking the Hub for the other."""
    if not expand_home(source).exists() and cache.is_cached(source, second):
        return find_file(source, first if cache.is_cached(source, first) else second)
    return find_file(source, first) or find_file(source, second)


def open_tensors(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again; "
            "in a git clone, run `git lfs pull`."
        ) from None
