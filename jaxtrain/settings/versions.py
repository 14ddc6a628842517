"""The versions of the config format. Later ones only add keys, so an older file opens with those at default."""

from typing import Any

from pydantic import BaseModel

from jaxtrain.errors import InputError

VERSION = 3
# The keys of each section in version 1. This is history: a new key needs no entry.
_FIRST_KEYS = {
    "": "version mesh model data train optimizer parallel checkpoint cluster",
    "model": (
        "preset init_from layers hidden heads kv_heads head_dim mlp vocab tied rope_base rope_scaling norm_eps "
        "qkv_bias qk_norm sliding_window init_std experts top_k shared_experts router normalize_top_k router_scale "
        "expert_groups top_groups balance_loss router_z_loss balance_bias_rate"
    ),
    "model.rope_scaling": "type factor low_freq_factor high_freq_factor original_max_positions",
    "data": "train eval holdout tokenizer seq_len packing long_documents shuffle phases text_field text_documents",
    "data.phases": "step global_batch weights",
    "train": (
        "steps tokens epochs global_batch micro_batch precision fp8_scaling recompute attention seed log_every "
        "eval_every profile_steps max_skipped_steps peak_tflops wandb_project"
    ),
    "optimizer": "name lr schedule warmup_steps decay_steps final_lr weight_decay b1 b2 eps clip_norm",
    "parallel": "zero zero_group schedule chunks context tp_overlap",
    "checkpoint": "every keep keep_every load load_optimizer",
    "cluster": "startup_timeout_s heartbeat_timeout_s stall_timeout_s profile",
    "data.train": "name path weight",
    "data.eval": "name path weight",
}
# Later keys whose default has changed since a release. The old one was left out of the hash, and so still is.
_RELEASED_DEFAULTS = {"checkpoint.every_minutes": 0, "model.separate_runs": True}
# Defaults that now follow from an imported model. Unless the user gave another value, a hash takes the released one.
_RELEASED_FOR_IMPORTS = {
    "model.balance_loss": 0.01,
    "model.router_z_loss": 0.0,
    "model.balance_bias_rate": 0.0,
    "model.mtp_layers": 0,
    "model.mtp_weight": 0.1,
    "lora.tokens": None,
}


def upgrade(version: Any) -> int:
    """The version that a file has once it is read."""
    if not str(version).isdecimal() or not int(str(version)):
        raise InputError(f"version={version} is not a config version. version={VERSION} would work.")
    if int(version) > VERSION:
        raise InputError(f"version={version}: this release reads config versions up to {VERSION}. Upgrade jaxtrain.")
    return VERSION


def identity(config: Any, dumped: dict[str, Any]) -> dict[str, Any]:
    """A dump of `config` as version 1 gave it, plus any later key that is away from its default.

    Run folders and trials are named by a hash of this, so a release that adds a key still finds them.
    """
    for key in config.unset & _RELEASED_FOR_IMPORTS.keys() if config.model.init_from else ():
        (section, name), value = key.split("."), _RELEASED_FOR_IMPORTS[key]
        config = config.replace(**{section: {name: value}})
        if name in dumped.get(section, {}):
            dumped = dumped | {section: dumped[section] | {name: value}}
    return _without_later_defaults(config, dumped, "") | ({"version": 1} if "version" in dumped else {})


def _without_later_defaults(value: Any, dumped: Any, section: str) -> Any:
    if isinstance(value, tuple | list) and isinstance(dumped, list):
        return [_without_later_defaults(*pair, section) for pair in zip(value, dumped, strict=True)]
    if not (isinstance(value, BaseModel) and isinstance(dumped, dict)):
        return dumped
    first, fields = _FIRST_KEYS.get(section, "").split(), type(value).model_fields
    return {
        key: _without_later_defaults(getattr(value, key), item, f"{section}.{key}".lstrip("."))
        for key, item in dumped.items()
        if key in first
        or key not in fields
        or getattr(value, key) not in _defaults(f"{section}.{key}", fields[key].get_default(call_default_factory=True))
    }


def _defaults(key: str, default: Any) -> tuple[Any, Any]:
    return default, _RELEASED_DEFAULTS.get(key, default)
