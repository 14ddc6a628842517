"""The known families: those in this folder, those of installed entry points, and those that the user's code adds.

No name from a config, a checkpoint or a Hub folder is ever imported. JAX is loaded only when a family is first needed.
"""

import dataclasses
import functools
import importlib
import importlib.metadata
import pkgutil
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.errors import InputError, suggest
from jaxtrain.huggingface.configs.model_types import ModelType
from jaxtrain.huggingface.configs.spelling import find_entry, tensors_of
from jaxtrain.settings.lora import Tuning
from jaxtrain.settings.model import ModelConfig
from jaxtrain.tracing.editions import was_edited

if TYPE_CHECKING:
    from jaxtrain.model.blueprint import Blueprint, Build

ENTRY_POINTS = "jaxtrain.families"
IMPORT_ADVICE = "If it is from a family of your own, add --import with its file."
Preset = dict[str, dict[str, Any]]

DEFAULT_PRESET = "tiny"


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    name: str
    """What `model.family` calls it."""
    build: "Build"
    """From `Sizes` to a `Decoder`."""
    settings: type[ModelConfig] = ModelConfig
    """A subclass adds keys to the `model` section."""
    presets: Mapping[str, Preset] = dataclasses.field(default_factory=dict)
    """The first is the family's default."""
    model_types: Sequence[ModelType] = ()
    """The models of `transformers` that it imports and exports, the plainest first."""

    is_built_in: bool = dataclasses.field(default=False, kw_only=True)
    """`register` sets it."""

    def __post_init__(self) -> None:
        for kind in self.model_types:
            named = {*kind.keys, *kind.always, *filter(None, kind.layer_types.values())}
            if unknown := sorted(named - self.settings.model_fields.keys()):
                advice = suggest(unknown[0], self.settings.model_fields)
                raise InputError(f"the model type {kind.name} sets {unknown[0]}, which its family lacks. {advice}")


def preset(shape: Sequence[int], batch: tuple[int, int], lr: float, precision: str = "bf16", **more: Any) -> Preset:
    """`shape` is (layers, hidden, heads, kv_heads, mlp, vocab), and `batch` (sequences a step, their length)."""
    model = dict(zip(("layers", "hidden", "heads", "kv_heads", "mlp", "vocab"), shape, strict=True))
    return {
        "model": model | more,
        "data": {"seq_len": batch[1]},
        "train": {"global_batch": batch[0], "precision": precision},
        "optimizer": {"lr": lr},
    }


TINY = preset((4, 128, 8, 4, 384, 257), (32, 128), 3e-3, "fp32")
"""The default model, and the sizes of a family that has no presets."""
_registered: dict[str, Family] = {}
"""The built-in ones come first."""


def register(family: Family) -> Family:
    """Makes a family known to every command. Its name, presets and model types win over built-in ones.

    Registering it again, as a notebook's cell does, replaces it.
    """
    is_built_in = sys._getframe(1).f_globals.get("__name__", "").startswith(f"{__package__}.")
    if not is_built_in:
        _import_built_in()
    for other in _registered.values():
        if other.name != family.name and not other.is_built_in and (taken := _names(family) & _names(other)):
            raise InputError(f"the family {other.name} already has the {min(taken)}. Give yours another name.")
    _registered.pop(family.name, None)
    _registered[family.name] = dataclasses.replace(family, is_built_in=is_built_in)
    return _registered[family.name]


def _names(family: Family) -> set[str]:
    return {*(f"preset {name}" for name in family.presets), *(f"model type {it.name}" for it in family.model_types)}


@functools.cache
def _import_built_in() -> None:
    # Llama comes first, so that lists start with the default.
    for name in ["llama", *(module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))]:
        importlib.import_module(f"{__package__}.{name}")


@functools.cache
def _import_installed() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # One broken package must not stop the runs that do not use it.
            warnings.warn(f"the family {entry.name} ({entry.value}) could not be imported: {error}", stacklevel=1)


def all_families() -> dict[str, Family]:
    _import_built_in()
    _import_installed()
    return _registered


def find_family(name: Any) -> Family:
    families = all_families()
    if not isinstance(name, str) or name not in families:
        raise InputError(f"model.family={name} is not a known family. {suggest(str(name), families)} {IMPORT_ADVICE}")
    # Caches know a family by its identity, so one whose code has changed, as in a notebook, makes way for a copy.
    if was_edited(name, families[name].build):
        families[name] = dataclasses.replace(families[name])
    return families[name]


def all_presets(first: Family | None = None) -> dict[str, Preset]:
    """Where several have one name, that of the family `first` wins, and then a user's."""
    found = [(family.name, family.presets) for family in (*all_families().values(), first) if family]
    return {
        name: settings | {"model": {"family": family} | settings["model"]}
        for family, presets in [("llama", {DEFAULT_PRESET: TINY}), *found]
        for name, settings in presets.items()
    }


def blueprint_of(model: ModelConfig, tuning: Tuning | None = None) -> "Blueprint":
    family = find_family(model.family)
    return _tuned(family, model, tuning) if tuning and (tuning.rank or tuning.freeze) else _blueprint(family, model)


@functools.lru_cache(maxsize=64)
def _tuned(family: Family, model: ModelConfig, tuning: Tuning) -> "Blueprint":
    from jaxtrain.model.tuning import tuned

    base = _blueprint(family, model)
    return tuned(base, tuning, _tensor_names(family, base))


def trained_matching(key: str, patterns: Sequence[str], model: ModelConfig, tuning: Tuning) -> set[str]:
    """The weights that train and that these patterns, which are the value of `key`, name."""
    from jaxtrain.model.tuning import matching

    if not patterns:
        return set()
    tensors = _tensor_names(find_family(model.family), blueprint_of(model))
    trained = blueprint_of(model, tuning).trained
    # An adapter also goes by its matrix's tensors.
    return matching(key, patterns, trained, {name: tensors[name.partition(".lora_")[0]] for name in trained})


@functools.lru_cache(maxsize=64)
def _tensor_names(family: Family, blueprint: "Blueprint") -> dict[str, list[str]]:
    """Each weight's names in `transformers`."""
    spellings = [it for kind in family.model_types for it in kind.spellings]

    def tensors(name: str) -> list[str]:
        entries = (find_entry(spelling, name, blueprint.weights[name].group) for spelling in spellings)
        return [tensor for entry in entries if entry for tensor in tensors_of(entry[1])]

    return {name: tensors(name) for name in blueprint.weights}


@functools.lru_cache(maxsize=256)
def _blueprint(family: Family, model: ModelConfig) -> "Blueprint":
    from jaxtrain.model.blueprint import draw_up

    return draw_up(family.build, model)
