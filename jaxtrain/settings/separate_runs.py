"""Earlier releases gave qwen2-moe a group for each run of layers: `dense`, `layers`, `dense_2` and so on.

It now has one for each kind, and reading such a checkpoint joins the runs' arrays. Where that would change the
training, `model.separate_runs` keeps them apart.
"""

import itertools
import re
from collections.abc import Collection
from typing import Any

from jaxtrain.settings.section import Settings

KEY = "separate_runs"


def with_runs_apart_if_needed(settings: Settings, has_own_optimizer: bool = False) -> Settings:
    """They are needed by a pattern that names one. In an older config, `dense` and `layers` are the first runs alone.

    A user's optimizer may treat an array as a whole, as LAMB does.
    """
    match settings.get("model"):
        case {"family": "qwen2-moe", **keys} if KEY not in keys:
            patterns = f"{_value(settings, 'train', 'freeze')} {_value(settings, 'lora', 'targets')}"
            is_older = str(settings.get("version")) in ("1", "2")
            if has_own_optimizer or re.search(r"_\d|dense|layers" if is_older else r"_\d", patterns):
                return settings | {"model": settings["model"] | {KEY: True}}
    return settings


def keys_of_runs(key: str, saved: Collection[str], model: Any) -> list[str]:
    """The `saved` arrays that make up the array `key`, in the order of their layers."""
    if getattr(model, KEY, True) or not (group := re.search(r"\.(dense|layers)(?=\.)", key)):
        return [key]
    later = (f"{key[: group.end()]}_{number}{key[group.end() :]}" for number in itertools.count(2))
    return [key, *itertools.takewhile(saved.__contains__, later)]


def _value(settings: Settings, section: str, key: str) -> Any:
    return keys.get(key) if isinstance(keys := settings.get(section), dict) else None
