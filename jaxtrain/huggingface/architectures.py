"""Which family builds a Hugging Face model, and which of transformers' model types holds one of ours."""

from collections.abc import Iterator
from typing import Any

from jaxtrain.errors import InputError, naming
from jaxtrain.families.registry import IMPORT_ADVICE, Family, all_families, find_family
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.huggingface.configs.model_types import ModelType, context_length, read_model, write_model
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.huggingface.hub import model_files, weight_files
from jaxtrain.huggingface.peft.adapter_config import base_of
from jaxtrain.settings.model import EXPERT_KEYS, NAMING_KEYS, ModelConfig
from jaxtrain.settings.section import Settings

# These steer training, and leave no trace in what the trained model computes.
_TRAINING_KEYS = {*NAMING_KEYS, "family", "init_std", "balance_loss", "router_z_loss", "separate_runs", "mtp_weight"}
_TRAINING_KEYS |= {"balance_over", "mup_base_hidden"}
# A multimodal model states these for its text model.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id")


def read_config(source: str) -> Settings:
    """The `config.json` of a folder or a name; of a multimodal model, that of its text model."""
    path = model_files.find_file(base_of(source), "config.json")
    if path is None:
        raise InputError(
            f"model.init_from={source} has no config.json. Give a folder that transformers or `jaxtrain convert` "
            "wrote; to start from a jaxtrain run, use checkpoint.load instead."
        )
    found = read_json(path)
    inner = [it for it in _model_types().values() if it[1].multimodal and it[1].multimodal == found.get("model_type")]
    if not inner:
        return found
    family, kind = max(reversed(inner), key=lambda it: not it[0].is_built_in)
    if not isinstance(text := found.get("text_config") or {}, dict):
        raise InputError(f"{path}: text_config is {shown(text)}. It must be a JSON object.")
    outer = {key: found[key] for key in _OUTER_KEYS if found.get(key) is not None}
    # Some folders can hold several types of text model. A user's type takes them all.
    is_named = family.is_built_in and text.get("model_type") not in (None, found["model_type"])
    return text | outer | {"model_type": text["model_type"] if is_named else kind.name}


def _model_types() -> dict[str, tuple[Family, ModelType]]:
    """A user's family comes later, and so wins."""
    return {kind.name: (family, kind) for family in all_families().values() for kind in family.model_types}


def find_model_type(found: Settings) -> tuple[Family, ModelType]:
    """Of a `config.json`."""
    known = _model_types()
    if not isinstance(name := found.get("model_type"), str) or name not in known:
        names = [name for _, kind in known.values() for name in (kind.name, kind.multimodal) if name]
        raise InputError(f"model_type={shown(name)} is not implemented. These are: {', '.join(names)}. {IMPORT_ADVICE}")
    return known[name]


def architecture_of(source: str, found: Settings | None = None) -> Settings:
    """The `model` keys that describe the model in a folder or under a name. `found` stands in for its config.json."""
    found = found or read_config(source)
    with naming(f"{source}/config.json"):
        family, model_type = find_model_type(found)
        model_type.leaves_out(model_type.filled(found))  # So that its keys are checked with the others.
        return read_model(found, model_type, family.settings) | {"family": family.name}


def as_stored(source: str) -> Settings:
    """The same, with the layers of multi-token prediction that it has tensors for."""
    model, found = architecture_of(source), read_config(source)
    model_type = find_model_type(found)[1]
    if not (predictors := model_type.predictors):
        return model
    with naming(f"{source}/config.json"):
        is_stated = predictors.starts(found := model_type.filled(found))
    tensors = weight_files.tensor_names(base_of(source), found.get("transformers_weights")) if is_stated else ()
    count = predictors.count_in(found, tensors)
    return model | ({"mtp_layers": count, "mtp_weight": predictors.weight} if count else {})


def context_of(source: str) -> int:
    """The most positions that the model in a folder or under a name is made for, or 0 if it does not say."""
    found = read_config(source)
    return context_length(find_model_type(found)[1], found)


def model_type_of(model: ModelConfig, origin: Settings | None = None) -> ModelType:
    """The one that holds this model exactly: that of the `config.json` it came from; `export_as`; or the plainest."""
    kinds = find_family(model.family).model_types
    works = "`jaxtrain evaluate` and `jaxtrain generate` work on this model as it is."
    if not kinds:
        raise InputError(f"model.family={model.family} names no model type of transformers to export to. {works}")
    kinds = sorted(kinds, key=lambda kind: kind.name != model.export_as)
    kinds = [kind for kind in kinds if origin and kind.name == origin["model_type"]] or kinds
    lost = [_lost_in(kind, model, origin) for kind in kinds]
    if [] in lost:
        return kinds[lost.index([])]
    keys = dict.fromkeys(key for keys in lost if len(keys) == min(map(len, lost)) for key in keys)
    raise InputError(
        f"None of the model types {', '.join(kind.name for kind in kinds)} has "
        f"{' with '.join(f'model.{key}={getattr(model, key)}' for key in keys)}, so transformers would compute "
        f"other logits. {works}"
    )


def as_exported(model: ModelConfig, model_type: ModelType) -> ModelConfig:
    """With only the predictors that the type can hold. They have no part in the logits."""
    most = model_type.predictors.most if model_type.predictors else 0
    return model.model_copy(update={"mtp_layers": most}) if model.mtp_layers > most else model


def notes_on_export(model: ModelConfig, model_type: ModelType) -> Iterator[str]:
    if note := _note_on_type(model, model_type):
        yield note
    if (kept := as_exported(model, model_type).mtp_layers) < model.mtp_layers:
        yield f"The type {model_type.name} holds {kept} of model.mtp_layers={model.mtp_layers}, as will an export."


def _note_on_type(model: ModelConfig, model_type: ModelType) -> str | None:
    """If it is not the one asked for."""
    asked = next((kind for kind in find_family(model.family).model_types if kind.name == model.export_as), model_type)
    if asked.name == model_type.name or not (lost := _lost_in(asked, model, None)):
        return None
    keys = " with ".join(f"model.{key}={getattr(model, key)}" for key in lost)
    return f"The type {asked.name} cannot hold {keys}, so an export is of the type {model_type.name}."


def config_json(model: ModelConfig, seq_len: int, origin: Settings | None = None) -> Settings:
    model_type = model_type_of(model, origin)
    return write_model(as_exported(model, model_type), model_type, seq_len, origin)


def _lost_in(kind: ModelType, model: ModelConfig, origin: Settings | None) -> list[str]:
    """The keys that come back changed when the model is written as this type and read again."""
    if rejected := kind.rejects(model):
        return list(rejected)
    if "experts" in kind.keys and not model.experts and "dense_mlp" not in kind.keys:
        return ["experts"]
    again = type(model)(**read_model(write_model(model, kind, 1, origin), kind, type(model)))
    ours, theirs = _essentials(model), _essentials(again)
    return [key for key, value in ours.items() if theirs.get(key, value) != value]


def _essentials(model: ModelConfig) -> dict[str, Any]:
    """What decides the logits, with one spelling for settings that mean the same."""
    keys = model.model_dump(exclude=_TRAINING_KEYS | {"expert_groups", "mtp_layers"})
    stretch, windowed = model.rope_scaling, any(model.windows)
    keys["rope_scaling"] = stretch and stretch.in_use() | {"long": None}  # transformers chooses by each input's length.
    has_own_rope = windowed and (stretch or model.local_rope_base != model.rope_base)
    keys["local_rope_base"] = model.local_rope_base if has_own_rope else None
    keys["rope_fraction"] = model.rope_width
    for key in [key for key, value in keys.items() if key.endswith("_layers") and isinstance(value, tuple)]:
        keys[key] = set(keys[key]) & set(range(model.layers))
    keys["top_groups"] = model.top_groups < model.expert_groups and (model.top_groups, model.expert_groups)
    keys["global_layers"] = [window is None for window in model.windows]
    keys["sliding_window"] = model.sliding_window if windowed else None
    return {key: value for key, value in keys.items() if model.experts or key not in EXPERT_KEYS}
