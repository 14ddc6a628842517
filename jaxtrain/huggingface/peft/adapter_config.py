"""What an `adapter_config.json` asks of PEFT beyond ranks and scales, and the model that it is for."""

import re
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.huggingface.hub import model_files
from jaxtrain.settings.section import Settings

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE = "base_model_name_or_path"
# With any of these, the saved tensors alone do not give the adapted model. PEFT names its variants of LoRA alike.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|lora_bias")
_HARMLESS = ("use_rslora", "eva_config", "runtime_config", "megatron_config")
# Other starts, such as PiSSA, change the base model too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def adapter_in(source: str) -> Path | None:
    """The folder of the adapter that transformers puts on the model when it is given this folder or name."""
    if not (config := model_files.find_file(source, CONFIG_FILE, optional=True)) or not config.exists():
        return None
    model_files.find_file(source, WEIGHTS_FILE)
    return config.parent


def base_of(source: str) -> str:
    """Where its weights are. As in transformers, only a folder with a `config.json` has them beside an adapter."""
    if (expand_home(source) / "config.json").is_file() or not (folder := adapter_in(source)):
        return source
    config = read_json(folder / CONFIG_FILE)
    base, advice = config.get(BASE), f"Set {BASE} there to a folder that holds the model which it was trained on."
    if not base or not isinstance(base, str) or config.get("revision") not in (None, "main"):
        named = f"the revision {shown(config['revision'])} of {base}" if base and config.get("revision") else "no model"
        raise InputError(f"{folder / CONFIG_FILE} names {named}. {advice}" + ' Set "revision": null.' * bool(base))
    try:
        if model_files.find_file(base, "config.json"):
            return base
        cause = "it has no config.json"
    except InputError as error:
        cause = str(error).partition("\n")[0].removeprefix("model.init_from=").rstrip(".")
    raise InputError(f"{source} holds only an adapter, for {base}, which cannot be read: {cause}. {advice}")


def variants_in(config: Settings) -> list[str]:
    """The settings that make it more than a plain LoRA, as `key=value`."""
    keys = ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
    keys += [key for key, value in config.items() if value and _VARIANT.fullmatch(key) and key not in _HARMLESS]
    keys += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    return [f"{key}={shown(config[key])}" for key in keys]


def is_targeted(config: Settings, module: str) -> bool:
    """Whether PEFT gives this module an adapter. It passes over the saved tensors of any other."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _names(config.get("exclude_modules"), module):
        return False
    if isinstance(targets, list) and module not in targets and layers not in (None, []):
        layer = int(re.findall(r"\.(\d+)\.", module)[0])
        return _names(targets, module) and layer in (layers if isinstance(layers, list) else [layers])
    return targets in (None, "all-linear") or _names(targets, module)


def _names(patterns: Any, module: str) -> bool:
    """A text is a regular expression for the whole name, and a list holds ends of names."""
    if isinstance(patterns, str):
        try:
            return bool(re.fullmatch(patterns, module))
        except re.error:
            return False
    return isinstance(patterns, list) and any(f".{module}".endswith(f".{end}") for end in patterns)
