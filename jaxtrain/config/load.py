"""Builds a `Config` from defaults, a preset, YAML files and `section.key=value` overrides, in that order."""

import functools
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model

from jaxtrain.config import like
from jaxtrain.config.adapter_defaults import with_adapter_defaults, with_token_defaults
from jaxtrain.config.stretching import inherited, with_longrope_factors, with_stretch_defaults
from jaxtrain.config.unread import check_nothing_is_ignored
from jaxtrain.errors import InputError, suggest
from jaxtrain.families.registry import DEFAULT_PRESET, IMPORT_ADVICE, all_presets, find_family, trained_matching
from jaxtrain.files.paths import exists, expand_home
from jaxtrain.files.reading.yaml_file import dump_yaml, parse_yaml, read_yaml
from jaxtrain.huggingface import architectures
from jaxtrain.objectives.objective import USUAL, Objective, RowKind
from jaxtrain.objectives.registry import all_objectives, find_objective, is_taken, objective_of
from jaxtrain.settings import separate_runs
from jaxtrain.settings.mesh import MeshShape
from jaxtrain.settings.messages import describe, fields_of
from jaxtrain.settings.model import ADJUSTABLE_KEYS, SOURCE_KEYS, ModelConfig
from jaxtrain.settings.patterns import parts_of_key
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Section, Settings, Size, Unread
from jaxtrain.settings.training import LENGTH_KEYS, TrainConfig

SECTIONS = tuple(name for name in Config.model_fields if name not in ("version", "mesh"))


def load_config(*parts: str | Path | Settings, mesh: str | MeshShape | None = None) -> Config:
    """Each part is a YAML file, a `section.key=value` string or a nested dict; later ones override earlier ones."""
    settings: Settings = {}
    for layer in _layers(parts):
        settings = _override(settings, layer)
    if mesh is not None:
        settings["mesh"] = mesh
    config = _validate(_with_model_defaults(with_adapter_defaults(settings)))
    given = settings.get("model", {})
    _check_export_as(config.model)
    config = with_token_defaults(config, settings)
    config = with_stretch_defaults(config, given.get("rope_scaling") or {}, read_saved_config)
    check_nothing_is_ignored(config.model, given, config.data.seq_len)
    config = _with_predictors_for(objective_of(config), given)
    for key, patterns in (("no_decay", config.optimizer.no_decay), ("lr_scales", dict(config.optimizer.lr_scales))):
        trained_matching(f"optimizer.{key}", list(patterns), config.model, config.tuning)
    return config.with_unset(_keys_of(type(config)) - set(_dotted_keys(settings)))


def _with_predictors_for(objective: Objective, given: Settings) -> Config:
    """They imitate every labelled token, which would work against an objective that does not."""
    config = objective.config
    if objective.imitates or not config.model.predictors:
        return config
    if "mtp_weight" in given:
        raise InputError(
            f"multi-token prediction does not train under train.objective={objective.name}. "
            "model.mtp_weight=0 would work, and an export then still has its layers."
        )
    return config.with_value("model.mtp_weight", 0.0)


@functools.cache
def _keys_of(kind: type[Config]) -> frozenset[str]:
    return frozenset(key for key, _ in fields_of(kind))


def stated_keys(*parts: str | Path | Settings) -> set[str]:
    """The `section.key`s that these arguments of `load_config` set."""
    return {key for layer in _layers(parts) for key in _dotted_keys(layer)}


def _dotted_keys(settings: Settings, prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{name}.")


def with_values(config: Config, values: Settings) -> Config:
    """With these `section.key`s changed, and with the defaults that follow from them."""
    for key, value in values.items():
        config = config.with_value(key, value)
    return with_longrope_factors(config, is_chosen="model.rope_scaling.long" not in config.unset) if values else config


def read_saved_config(source: str | Path | Settings) -> Config:
    """A config as a run saved it. It is complete, so its preset, `init_from` and objective are not consulted."""
    return _validate(source if isinstance(source, dict) else read_yaml(source), is_saved=True)


def with_usual_objective(config: Config, rows: RowKind) -> Config:
    """With the built-in objective for those rows, at its defaults, in place of its own."""
    keys = {"z_loss", *(key for kind in all_objectives().values() for key in kind.train_keys)}
    usual = _config_class(type(config.model)).model_construct(
        **{key: getattr(config, key) for key in Config.model_fields}
    )
    train = TrainConfig().model_dump(include=keys) | {"objective": USUAL[rows]}
    return usual.with_unset(config.unset).replace(train=train)


def to_yaml(config: Config) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def _layers(parts: tuple[str | Path | Settings, ...]) -> list[Settings]:
    """Consecutive overrides form one layer, so that their order among themselves matters only per key."""
    layers: list[Settings] = []
    overrides: Settings | None = None
    for part in parts:
        if isinstance(part, str) and re.match(r"[\w.-]+=", part) and not exists(part.split("/")[0]):
            if overrides is None:
                layers.append(overrides := {})
            overrides.update(_merge(overrides, _parse_override(part)))
        else:
            overrides = None
            layers.append(part if isinstance(part, dict) else _read_file(part))
    return layers


def _read_file(path: str | Path) -> Settings:
    settings = read_yaml(path)
    # A section whose keys are all commented out reads as null.
    return {key: value for key, value in settings.items() if not (key in SECTIONS and value is None)}


def _parse_override(text: str) -> Settings:
    key, _, raw = text.partition("=")
    value: Any = raw  # Left as text: the key's type decides whether 1e-4 or 007 is a number or a name.
    if raw.lower() in ("null", "none"):
        field = dict(fields_of(Config)).get(key)
        value = "none" if field and "none" in typing.get_args(field.annotation) else None
    elif re.fullmatch(r"\[.*\]|\{.*\}", raw.strip(), re.DOTALL):
        value = parse_yaml(raw, key)
    for name in reversed(parts_of_key(key)):
        value = {name: value}
    return value


def _merge(base: Settings, changes: Settings) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        if both_nested and key == "rope_scaling":
            merged[key] = inherited(base[key], value) | value
        else:
            merged[key] = _merge(base[key], value) if both_nested and key != "mesh" else value
    return merged


def _override(base: Settings, layer: Settings) -> Settings:
    """Merges, letting a later choice of model, objective or run length displace an earlier one."""
    for name in SECTIONS:
        if not isinstance(layer.get(name, {}), dict):
            raise InputError(f"{name} is a section, not a value. Set its keys, as in {name}.KEY=VALUE.")
    base, model = dict(base), layer.get("model", {})
    earlier = base.get("model", {})
    if any(model.get(key) and model[key] != earlier.get(key) for key in SOURCE_KEYS):
        base["model"] = {}
    before = _objective_in(base)
    if layer.get("train", {}).get("objective", before) != before and not is_taken(before):
        base.pop(before, None)
    if any(layer.get("train", {}).get(key) is not None for key in LENGTH_KEYS):
        base["train"] = {key: value for key, value in base.get("train", {}).items() if key not in LENGTH_KEYS}
    return _merge(base, layer)


def _with_model_defaults(settings: Settings) -> Settings:
    given = settings.get("model", {})
    family = find_family(given.get("family", "llama"))  # First, since an unknown family's presets are unknown too.
    if len(sources := [key for key in SOURCE_KEYS if given.get(key)]) > 1:
        raise InputError(
            f"model.{sources[1]} sets the whole architecture, so model.{sources[0]} cannot be given with it."
        )
    if sources == ["like"] and like.is_complete(given):
        return settings
    if sources and sources != ["preset"]:
        return _with_published_defaults(settings, *sources)
    presets = all_presets(family if "family" in given or not sources else None)
    name = str(given.get("preset") or next(iter(family.presets), DEFAULT_PRESET))
    if name not in presets:
        raise InputError(f"model.preset={name} is not a preset. {suggest(name, presets)} {IMPORT_ADVICE}")
    settings = _merge(presets[name], _merge(settings, {"model": {"preset": name}}))
    return settings | {"model": _with_head_dim(settings["model"])}


def _with_published_defaults(settings: Settings, key: str) -> Settings:
    """`key` is `init_from` or `like`."""
    given, source = settings["model"], str(settings["model"][key])
    if exists(source) and (folder := expand_home(source)).is_dir():
        source = str(folder.absolute())
    published = like.defaults_like(source, given) if key == "like" else architectures.as_stored(source)
    if given.get("family", published["family"]) != published["family"]:
        raise InputError(
            f"{source} is of model.family={published['family']}, not {given['family']}. Leave that key out."
        )
    settings = _merge({"model": published}, _merge(settings, {"model": {key: source}}))
    if key == "like":
        return settings | {"model": _with_head_dim(settings["model"])}
    _check_same_architecture(_validate({"model": published}).model, _validate(settings).model)
    return settings


def _check_export_as(model: ModelConfig) -> None:
    if model.export_as and model.init_from:
        raise InputError("model.export_as has no effect with model.init_from, whose type is kept. Leave it out.")
    if model.export_as not in (None, *(names := [kind.name for kind in find_family(model.family).model_types])):
        raise InputError(
            f"model.export_as={model.export_as} is no model type of model.family={model.family}. "
            f"model.export_as={next(iter(names), 'null')} would work."
        )


def _with_head_dim(model: Settings) -> Settings:
    if model.get("head_dim") is not None:
        return model
    try:
        hidden, heads = TypeAdapter(list[Size]).validate_python([model.get("hidden"), model.get("heads")])
    except ValidationError:
        return model | {"head_dim": 2}  # The check of the whole section will name the wrong one.
    if hidden % heads:
        works = 2 * heads * max(1, round(hidden / heads / 2))
        raise InputError(
            f"model.heads={heads} does not divide model.hidden={hidden}. "
            f"model.hidden={works} would work, or set model.head_dim."
        )
    return model | {"head_dim": hidden // heads}


def _check_same_architecture(imported: ModelConfig, wanted: ModelConfig) -> None:
    if wanted.vocab < imported.vocab:
        raise InputError(
            f"model.vocab={wanted.vocab} differs from {imported.vocab} in {wanted.init_from}, whose vocabulary can "
            f"only grow. model.vocab={imported.vocab} or more would work."
        )
    if wanted.mtp_layers > imported.mtp_layers:
        raise InputError(
            f"model.mtp_layers={wanted.mtp_layers} is more than the {imported.mtp_layers} that {wanted.init_from} has. "
            "Leave it out."
        )
    for key, value in imported:
        if key not in (*ADJUSTABLE_KEYS, "vocab", "mtp_layers", separate_runs.KEY) and getattr(wanted, key) != value:
            raise InputError(
                f"model.{key}={getattr(wanted, key)} differs from {value} in {wanted.init_from}, and "
                f"model.init_from sets the whole architecture. Leave model.{key} out."
            )


@functools.cache
def _config_class(model: type[ModelConfig], **objective: type[Section]) -> type[Config]:
    """`Config`, with a family's own keys in its `model` section, and with the objective's section if it has one."""
    sections: dict[str, Any] = {name: (section, ...) for name, section in {"model": model, **objective}.items()}
    return create_model("Config", __base__=Config, **sections) if objective or model is not ModelConfig else Config


def _objective_in(settings: Settings) -> str:
    train = settings.get("train")
    return str((train if isinstance(train, dict) else {}).get("objective", USUAL["documents"]))


def _objective_section(settings: Settings, is_saved: bool) -> dict[str, type[Section]]:
    """A saved one is only carried along, so that a checkpoint opens without the code of its objective."""
    name = _objective_in(settings)
    if is_saved:
        return {name: Unread} if name in settings and not is_taken(name) else {}
    for other, kind in all_objectives().items():
        if kind.settings and other in settings and other != name:
            raise InputError(f"the keys of {other} have no effect without train.objective={other}.")
    return {name: section} if (section := find_objective(name).settings) else {}


def _validate(settings: Settings, is_saved: bool = False) -> Config:
    model = settings.get("model")
    family = find_family(model.get("family", "llama") if isinstance(model, dict) else "llama")
    settings = separate_runs.with_runs_apart_if_needed(settings)
    sections = _objective_section(settings, is_saved)
    kind = _config_class(family.settings, **sections)
    try:
        return kind.model_validate(settings | {name: settings.get(name) or {} for name in sections})
    except ValidationError as error:
        raise InputError(describe(error, kind)) from None
