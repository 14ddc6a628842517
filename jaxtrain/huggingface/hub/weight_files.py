"""Which safetensors files hold a model's weights. `named` is the one that `config.json` asks for, if any."""

from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.hub.model_files import INDEX_FILE, SINGLE_FILE


def weight_files(source: str, named: Any = None) -> list[Path]:
    index = _first_file(source, named)
    if index is None:
        raise InputError(
            f"model.init_from={source} has neither {SINGLE_FILE} nor {INDEX_FILE}. Pickled weights (.bin, .pth) are "
            "never read: load them in transformers and call save_pretrained, which writes safetensors."
        )
    if index.suffix == ".safetensors":
        return [index]
    return [_file_named(source, name, str(index)) for name in sorted(set(_places(index).values()))]


def tensor_names(source: str, named: Any = None) -> Collection[str]:
    """Of a sharded model, this fetches only the index."""
    if (index := _first_file(source, named)) is None:
        return ()
    return model_files.open_tensors(index).keys() if index.suffix == ".safetensors" else _places(index)


def _first_file(source: str, named: Any) -> Path | None:
    if not named:
        return model_files.find_either(source, SINGLE_FILE, INDEX_FILE)
    if not str(named).endswith((".safetensors", ".safetensors.index.json")):
        raise InputError(f"{source}/config.json: transformers_weights={str(named)[:80]!r} is no safetensors file.")
    return _file_named(source, str(named), f"{source}/config.json")


def _places(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{index}: weight_map must give the name of a file for each tensor.")
    return places


def _file_named(source: str, name: str, by: str) -> Path:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise InputError(f"{by} names {name}, which is outside the model's folder.")
    if (path := model_files.find_file(source, name)) is None:
        raise InputError(f"{by} names {name}, which is missing. Copy or download the model again.")
    return path
