"""Finds the `model` settings that a family never looks at, so that none is ignored in silence."""

import functools
import inspect
from collections.abc import Collection
from typing import Any, cast

from jaxtrain.errors import InputError
from jaxtrain.families.registry import Family, find_family
from jaxtrain.settings.model import EXPERT_KEYS, NAMING_KEYS, ModelConfig

_USUAL_MTP_WEIGHT = ModelConfig.model_fields["mtp_weight"].default


class _Watched:
    """Stands in for the settings, and notes which are read."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self.keys_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.keys_read.add(name)
        member = inspect.getattr_static(type(self._model), name, None)
        # A property or a method reads further keys, so it is given the stand-in too.
        if isinstance(member, property) or inspect.isfunction(member):
            return member.__get__(self)
        return getattr(self._model, name)


def check_nothing_is_ignored(model: ModelConfig, given: Collection[str], length: int) -> None:
    for key in sorted(EXPERT_KEYS.intersection(given) if not model.experts else ()):
        if getattr(model, key) not in (type(model).model_fields[key].default, 0):
            raise InputError(f"model.{key} has no effect in a dense model. Set model.experts too, such as 8.")
    if "mtp_weight" in given and not model.mtp_layers and model.mtp_weight not in (0, _USUAL_MTP_WEIGHT):
        raise InputError("model.mtp_weight has no effect without layers of multi-token prediction. Leave it out.")
    for key in _unread(find_family(model.family), model, length):
        default = type(model).model_fields[key].default
        works = "null" if default is None else str(list(default) if isinstance(default, tuple) else default).lower()
        raise InputError(f"model.{key} has no effect in model.family={model.family}. model.{key}={works} would work.")


@functools.lru_cache(maxsize=256)
def _unread(family: Family, model: ModelConfig, length: int) -> list[str]:
    from jaxtrain.model.blueprint import draw_up
    from jaxtrain.parallel.one_rule import model_parts

    exempt = {"family", "mtp_weight", *NAMING_KEYS, *(() if model.experts else EXPERT_KEYS)}
    fields = type(model).model_fields.items()
    changed = {
        key for key, field in fields if not field.is_required() and getattr(model, key) != field.default
    } - exempt
    if not changed:
        return []
    watched = _Watched(model)
    blueprint = draw_up(family.build, cast(ModelConfig, watched))
    for part in model_parts.parts_of(blueprint, length):
        if changed - watched.keys_read:  # A module may keep the settings, and read them only when it is called.
            model_parts.traced_whole(part)
    return sorted(changed - watched.keys_read)
