"""RoPE in a `config.json`. transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.values import positive, refuse_unimplemented, shown
from jaxtrain.settings.model import ModelConfig
from jaxtrain.settings.rope import KEYS_BY_TYPE, RopeScaling
from jaxtrain.settings.section import Settings

ORIGINAL, FRACTION = "original_max_position_embeddings", "partial_rotary_factor"
FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")
# For a model that rotates nothing, whatever its file says.
NO_ROPE: Settings = {"rope_base": ModelConfig.model_fields["rope_base"].default, "rope_scaling": None}


def read_rope(found: Settings, keys: Mapping[str, str], default: Settings | None) -> Settings:
    """`keys` are the model type's, which say whether it has a fraction or a base for its windowed layers."""
    key = "rope_scaling" if found.get("rope_scaling") else "rope_parameters"  # Version 5 prefers the old key too.
    rope, model = found.get(key) or default or {}, {}
    by_type = found.get("rope_parameters") or {}
    if "local_rope_base" in keys and isinstance(rope, dict):
        if not isinstance(by_type, dict) or (by_type and not by_type.keys() & set(LAYER_TYPES)):
            raise InputError(f"rope_parameters={shown(by_type)} is not implemented. Give one for each layer type.")
        whole, local = (flat(by_type.get(kind) or {}, f"rope_parameters.{kind}") for kind in LAYER_TYPES)
        refuse_unimplemented(local, {"rope_type": ("default",), "type": ("default",), FRACTION: (1,)})
        # transformers looks for `truncate` only outside the layer types.
        rope = whole | (rope if key == "rope_scaling" else {}) | {"truncate": True}
        model["local_rope_base"] = local.get("rope_theta", found[keys["local_rope_base"]])
    rope = flat(rope, key)
    if "rope_fraction" in keys:
        model["rope_fraction"] = rope.get(FRACTION) or found.get(FRACTION) or 1.0
    else:
        refuse_unimplemented(rope, {FRACTION: (1,)})
    refuse_unimplemented(rope, {"short_mscale": (), "long_mscale": (), "llama_4_scaling_beta": (0,)})
    base = rope.get("rope_theta", found["rope_theta"])
    return model | {"rope_base": base, "rope_scaling": _read_scaling(found, rope, key)}


def flat(rope: Any, key: str) -> Settings:
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise InputError(f"{key}={shown(rope)} is not implemented. Only one RoPE setting for these layers is.")
    return rope


def _read_scaling(found: Settings, rope: Settings, key: str) -> Settings | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("su", "yarn") and "long_factor" in rope:  # Its names in the first Phi-3 models.
        kind = "longrope"
    if kind == "default":
        return None
    if kind not in tuple(KEYS_BY_TYPE):
        known = ", ".join(KEYS_BY_TYPE)
        raise InputError(f"{key} of type {shown(kind)} is not implemented. These are: default, {known}.")
    scaling = {"type": kind, "factor": rope.get("factor")}
    if kind == "linear":
        return scaling
    stated = found.get(ORIGINAL) or rope.get(ORIGINAL, found["max_position_embeddings"])
    original = scaling["original_max_positions"] = positive({ORIGINAL: stated}, ORIGINAL)
    if kind == "llama3":
        return scaling | {name: rope.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    if scaling["factor"] is None:
        scaling["factor"] = positive(found, "max_position_embeddings") / original
    # To transformers, a zero in these means the same as none.
    given = {name: rope[name] for name in KEYS_BY_TYPE[kind] if rope.get(name) or rope.get(name) is False}
    return given | scaling


def write_rope(model: ModelConfig, keys: Mapping[str, str], default: Settings | None, max_positions: int) -> Settings:
    """Under the old keys, which both versions read, unless those cannot say it."""
    stretch = model.rope_scaling
    scaling = _write_scaling(stretch, max_positions) if stretch else {"rope_type": "default"}
    found: Settings = {"rope_theta": model.rope_base, "rope_scaling": scaling if stretch or default else None}
    if stretch and stretch.type == "longrope":
        found[ORIGINAL] = stretch.original_max_positions
    if "local_rope_base" not in keys:
        return found
    local = model.local_rope_base or model.rope_base
    by_type = {FULL: scaling | {"rope_theta": model.rope_base}, SLIDING: {"rope_type": "default", "rope_theta": local}}
    return {keys["local_rope_base"]: local} | found | {"rope_parameters": by_type}


def _write_scaling(stretch: RopeScaling, max_positions: int) -> Settings:
    names = {"type": "rope_type", "original_max_positions": ORIGINAL}
    scaling = {names.get(key, key): value for key, value in stretch.in_use().items() if value is not None}
    if stretch.type != "longrope":
        return scaling
    # Phi-3 in transformers 4 takes exactly three keys, and finds the factor from the two lengths.
    implied = stretch.factor == max_positions / stretch.original_max_positions
    extra = {key: scaling[key] for key in ("attention_factor", *(() if implied else ("factor",))) if key in scaling}
    return extra | {"type": "longrope"} | {key: list(scaling[key]) for key in ("short_factor", "long_factor")}
