"""What a run remembers of `model.init_from`, and whether the adapters of `lora.init_from` belong on it."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from jaxtrain.config import Config, ModelConfig, load_config
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.huggingface.architectures import read_config
from jaxtrain.huggingface.configs.generation import GENERATION_FILE
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.peft.adapter_config import BASE, CONFIG_FILE
from jaxtrain.huggingface.peft.saved_lora import SavedLora
from jaxtrain.huggingface.weights.stored_model import StoredModel


def describe_origin(
    model: ModelConfig, notify: Callable[[str], None] = lambda message: None, adapters: str | None = None
) -> dict[str, Any]:
    """Enough to know the model again, and to export once it has gone. `adapters` is `lora.init_from`."""
    stored = StoredModel(model, adapters)
    saved = SavedLora(adapters) if adapters else None
    for notice in stored.notices + (saved.notices if saved else []):
        notify(notice)
    if saved:
        _check_belongs(saved, stored)
    sources = dict.fromkeys([str(model.init_from), stored.source])
    files = (model_files.find_file(source, GENERATION_FILE, optional=True) for source in sources)
    generation = next(filter(None, files), None)
    origin = {
        "config": read_config(stored.source),
        "generation_config": read_json(generation) if generation else {},
        "fingerprint": stored.fingerprint(),
        "multimodal": stored.is_multimodal,
        "has_copies": stored.has_copies,
    }
    if stored.adapter:
        return origin | {"is_base": False}
    return origin | ({} if stored.source == model.init_from else {"base": stored.source})


def is_on_origin(config: Config, origin: Mapping[str, Any] | None) -> bool:
    """Whether a run has adapters on weights that are still the published ones. A branch stores this as `is_base`."""
    return bool(origin and config.lora.rank and origin.get("is_base", not config.checkpoint.load))


def _check_belongs(saved: SavedLora, stored: StoredModel) -> None:
    """By the weights, if those of the model that it names are known, and otherwise by the name."""
    if not (named := saved.base):
        return
    if fingerprint := saved.base_fingerprint or _fingerprint_of_folder(named):
        if fingerprint == stored.fingerprint():
            return
        cause = f"whose weights were not those that {stored.source} has"
    else:
        # A snapshot in the Hub's cache lies under models--OWNER--NAME/snapshots.
        path = PurePath(stored.source.lower())
        names = {path.name, path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else None}
        is_other_revision = saved.revision not in (None, "main") and not expand_home(stored.source).is_dir()
        if PurePath(named.lower()).name in names and not is_other_revision:
            return
        cause = f"at the revision {saved.revision}" if is_other_revision else f"not {stored.source}"
    raise InputError(
        f"lora.init_from={saved.path} was trained on {named}, {cause}. Give that model as model.init_from. If you do "
        f'mean this one, set "{BASE}": null in {saved.path / CONFIG_FILE}.'
    )


def _fingerprint_of_folder(named: str) -> str | None:
    with contextlib.suppress(InputError, OSError):
        if (expand_home(named) / "config.json").is_file():
            return StoredModel(load_config({"model": {"init_from": named}}).model).fingerprint()
    return None
