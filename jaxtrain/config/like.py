"""`model.like`: a published architecture, with the keys that follow when the user changes its sizes."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jaxtrain.errors import InputError
from jaxtrain.huggingface import architectures
from jaxtrain.huggingface.configs.quantization import QUANTIZATION
from jaxtrain.settings.model import MOST_LAYERS, ModelConfig
from jaxtrain.settings.section import Settings, Size

# DeepSeek-V3's. Types that store a routing bias balance their experts with it, and their files give no rate.
_BIAS_RATE = 1e-3
# So many first layers may differ from a pattern, as dense ones before those with experts do.
_MOST_LEADING_LAYERS = 8


def is_complete(given: Settings) -> bool:
    """A run's own config.yaml has all the keys, and so outlives the source."""
    required = [key for key, field in ModelConfig.model_fields.items() if field.is_required()]
    return all(given.get(key) for key in (*required, "family", "export_as"))


def defaults_like(source: str, given: Settings) -> Settings:
    """The `model` keys of `source`, suited to the sizes among the user's `given` keys."""
    try:
        found = architectures.read_config(source) | {QUANTIZATION: None}
    except InputError as error:
        cause = str(error).replace("model.init_from=", "model.like=")
        raise InputError(f"{cause} A run under way needs no source, if it is given its own config.yaml.") from None
    model, model_type = architectures.architecture_of(source, found), architectures.find_model_type(found)[1]
    if model.get("experts") and model_type.stores_routing_bias:
        model.setdefault("balance_bias_rate", _BIAS_RATE)
    if model["kv_heads"] == model["heads"]:
        model["kv_heads"] = given.get("heads", model["heads"])
    if model["head_dim"] * model["heads"] == model["hidden"]:
        del model["head_dim"]
    with contextlib.suppress(ValidationError):  # The check of the whole section names a wrong number.
        if model["layers"] != (count := TypeAdapter(Size).validate_python(given.get("layers"))) <= MOST_LAYERS:
            model |= _lists_for(count, model, given, {*filter(None, model_type.layer_types.values())})
    return model | {"export_as": model_type.name}


def _lists_for(count: int, model: Settings, given: Settings, of_layer_types: set[str]) -> Settings:
    """The keys that list some layers' numbers, or that have an entry for each layer."""
    lists = {}
    for key, value in model.items():
        if key in given or not value or not isinstance(value, tuple):
            continue
        if key.endswith("_layers") or key in of_layer_types:
            marks = _continued(key, [layer in value for layer in range(model["layers"])], count)
            lists[key] = tuple(layer for layer, is_listed in enumerate(marks) if is_listed)
        elif len(value) == model["layers"]:
            lists[key] = _continued(key, value, count)
    return lists


def _continued(key: str, by_layer: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Its first `count` entries. More of them repeat its shortest pattern, which it must have at least twice."""
    if count <= (known := len(by_layer)):
        return tuple(by_layer[:count])
    for end in range(1, known):
        for start in range(min(end, known // 4 + 1, _MOST_LEADING_LAYERS + 1)):
            period = end - start
            if end + period <= known and all(by_layer[n] == by_layer[n - period] for n in range(end, known)):
                return tuple(by_layer[n if n < start else start + (n - start) % period] for n in range(count))
    raise InputError(
        f"model.layers={count} is more than the {known} of model.like, whose {key} has no pattern to repeat. "
        f"Give model.{key} too. model.layers={known} would also work."
    )
