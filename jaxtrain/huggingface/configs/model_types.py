"""Translates between a Hugging Face `config.json` and the `model` settings, by a table that each family supplies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.balancing import OF_TRANSFORMERS, Balancing
from jaxtrain.huggingface.configs.predictors import PredictorNames
from jaxtrain.huggingface.configs.quantization import QUANTIZATION, read_quantization
from jaxtrain.huggingface.configs.rope import FULL, LAYER_TYPES, ORIGINAL, SLIDING, read_rope, write_rope
from jaxtrain.huggingface.configs.spelling import Reshaped, Spelling
from jaxtrain.huggingface.configs.values import positive, refuse_unimplemented, shown
from jaxtrain.settings.model import EXPERT_KEYS, MOST_LAYERS, ModelConfig
from jaxtrain.settings.section import Settings

_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp": "intermediate_size",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 1e4, "max_position_embeddings": 2048}
# Keys that would change the computation, and the values at which they do not. Null is always allowed.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "shared_expert_intermediate_size": (0,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "configuration_files": ([],),
    "auto_map": ({},),
}
# Keys of the file that a model came from which no longer hold for its export.
_STALE = (
    *("_name_or_path", "transformers_version", "transformers.js_config", "transformers_weights"),
    *("rope_parameters", ORIGINAL, QUANTIZATION),
)
# transformers 5 saves any model's number of experts under Mixtral's key.
_EXPERT_COUNT = "num_local_experts"


@dataclasses.dataclass(frozen=True)
class ModelType:
    """A `model_type` of transformers. The keys that all of them share, RoPE's among them, need no entry."""

    name: str
    architecture: str
    spellings: Sequence[Spelling]
    """Each is a way to name every weight's tensor; exports use the first, and adapters the last, which is how
    transformers holds them in memory. A name may hold `{expert}`. Weights that share a tensor follow each other along
    its rows."""
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Our keys, and the keys of `config.json` that hold them."""
    always: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Our keys that have one value in every such model."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What transformers assumes for a key that the file leaves out."""
    only: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """Keys of the file that are implemented only at these values."""
    dropped: Sequence[str] = ()
    """Keys of the file that may have any value, and are not passed on to an export."""
    read: Callable[[Settings], Settings] = lambda found: {}
    """From the file to those of our keys that are no plain copy."""
    write: Callable[[Any], Settings] = lambda model: {}
    """The inverse of `read`."""
    rejects: Callable[[Any], Sequence[str]] = lambda model: ()
    """Those of our keys at whose values transformers cannot build such a model."""
    leaves_out: Callable[[Settings], Mapping[str, str]] = lambda found: {}
    """From the file to the tensors that are no part of our model: how their names start, and what they are for."""
    multimodal: str | None = None
    """The `model_type` of folders that hold such a model under `text_config`, beside other parts."""
    balancing: Balancing = OF_TRANSFORMERS
    """Where the file gives the strength of expert balancing, if the model has experts."""
    imposed_tokenizer: tuple[str, Callable[[Settings], tuple[Settings, Mapping[str, int]]]] | None = None
    """The class that `AutoTokenizer` uses for this type whatever the folder says, and the way out for a tokenizer
    that the class would change: from a `config.json` to that of another type, and the lengths of its further biases."""
    prefix: str | Mapping[str, str] = "model.layers.{layer}."
    """How the names of a layer's tensors start, for all groups or for each. `{layer}` is the layer's number in the
    model, and `{index}` that in its group."""
    layer_types: Mapping[str, str | None] = dataclasses.field(default_factory=lambda: dict.fromkeys(LAYER_TYPES))
    """The values that the file's `layer_types` may have, each with our key that lists those layers. The first with
    None stands for the other layers."""
    respell: Callable[[Settings], Settings] = lambda found: {}
    """From the file to the keys that it states in another way, such as under an older name. All else reads those."""
    in_multimodal: Callable[[str], str] = lambda name: name.replace("model.", "model.language_model.", 1)
    """From a module's name to that in the multimodal model, as transformers holds it in memory."""
    peft_refuses: Sequence[str] = ()
    """The modules for which PEFT loads no adapter."""
    predictors: PredictorNames | None = None
    """If it can hold layers of multi-token prediction."""

    def __post_init__(self) -> None:
        if isinstance(self.spellings, Mapping):
            object.__setattr__(self, "spellings", (self.spellings,))
        for key, value in (entry for spelling in self.spellings for entry in spelling.items()):
            if not isinstance(value, Reshaped) and not (isinstance(key, str) and isinstance(value, str)):
                raise InputError(
                    f"the model type {self.name} maps {key!r} to {value!r}. Give one weight and one tensor, or "
                    "Reshaped(tensors, write)."
                )

    @property
    def stores_routing_bias(self) -> bool:
        return any("balance_bias" in str(key) for key in self.spellings[0])

    def filled(self, given: Settings) -> Settings:
        """A `config.json` with the keys that it leaves out."""
        found = _DEFAULTS | dict(self.defaults) | given
        return found | self.respell(found)


def read_model(given: Settings, model_type: ModelType, settings: type[ModelConfig]) -> Settings:
    """The `model` keys that a `config.json` describes."""
    found, keys = model_type.filled(given), _KEYS | dict(model_type.keys)
    handled = {*keys.values(), *model_type.dropped}
    refuse_unimplemented(found, {key: _ONLY[key] for key in _ONLY if key not in handled} | dict(model_type.only))
    read_quantization(found)
    listed = _read_layer_lists(found, model_type, keys["layers"])
    if "experts" in keys:
        found[keys["experts"]] = found.get(_EXPERT_COUNT, found.get(keys["experts"]))
        positive(found, keys["experts"])
    if found.get(keys["kv_heads"]) is None:
        found[keys["kv_heads"]] = found.get(keys["heads"])
    if found.get(keys["head_dim"]) is None:
        found[keys["head_dim"]] = positive(found, keys["hidden"]) // positive(found, keys["heads"])
    model = {ours: found.get(theirs) for ours, theirs in keys.items()}
    model |= read_rope(found, keys, model_type.defaults.get("rope_parameters"))
    model |= dict(model_type.always) | listed | model_type.read(found)
    if any(key and key not in model for key in model_type.layer_types.values()):
        raise InputError(f"layer_types is missing. It must give each layer one of {', '.join(model_type.layer_types)}.")
    if not model.get("sliding_window"):
        model.pop("local_rope_base", None)
    if not model.get("experts"):
        model = {key: value for key, value in model.items() if key not in EXPERT_KEYS}
    try:
        if model.get("experts"):
            model |= model_type.balancing.read(found, settings.model_validate(model))
        return settings.model_validate(model).model_dump(include=set(model))
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"] or problem["type"] == "value_error":
            raise InputError(problem["msg"].removeprefix("Value error, ")) from None
        key = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
        key = (keys | {"rope_base": "rope_theta"}).get(key, key)
        cause = "is missing" if problem["input"] is None else f"is {shown(problem['input'])}"
        raise InputError(f"{key} {cause}. {problem['msg']}.") from None


def write_model(model: ModelConfig, model_type: ModelType, seq_len: int, origin: Settings | None = None) -> Settings:
    """A `config.json` that transformers 4 and 5 read alike. Keys that jaxtrain has no say in stay as in `origin`."""
    found = {key: value for key, value in (origin or {}).items() if key not in (*_STALE, *model_type.dropped)}
    if not origin:
        found["pad_token_id"] = None  # Some types' default lies outside a small vocabulary.
    found |= {"architectures": [model_type.architecture], "model_type": model_type.name}
    found["hidden_act"] = (_ONLY | dict(model_type.only))["hidden_act"][0]
    found.setdefault("intermediate_size", model.mlp)
    keys = _KEYS | dict(model_type.keys)
    if model.experts:
        found |= model_type.balancing.write(model, origin or {}, model_type.stores_routing_bias)
    elif "experts" in keys:  # Every layer is dense, so the experts' keys stay as they are.
        found.setdefault(keys["experts"], 1)
        keys = {ours: theirs for ours, theirs in keys.items() if ours not in (*EXPERT_KEYS, "experts")}
    found |= {theirs: getattr(model, ours) for ours, theirs in keys.items()}
    length = max(seq_len, context_length(model_type, origin) if origin else 0)
    found |= write_rope(model, model_type.keys, model_type.defaults.get("rope_parameters"), length)
    if model_type.predictors:
        found[model_type.predictors.key] = model.mtp_layers
    own = model_type.write(model)
    return found | own | _write_layer_lists(model, model_type, own) | {"max_position_embeddings": length}


def _read_layer_lists(found: Settings, model_type: ModelType, count_key: str) -> Settings:
    kinds, known = found.get("layer_types"), model_type.layer_types
    if kinds is None:
        return {}
    if not isinstance(kinds, list) or any(kind not in tuple(known) for kind in kinds):
        raise InputError(f"layer_types={shown(kinds)} is not implemented. Only {' and '.join(known)} are.")
    lists = {key: tuple(n for n, kind in enumerate(kinds) if known[kind] == key) for key in known.values() if key}
    if lists and len(kinds) != positive(found, count_key):
        raise InputError(f"layer_types has {len(kinds)} entries, for {count_key}={found[count_key]}.")
    return lists


def _write_layer_lists(model: ModelConfig, model_type: ModelType, own: Settings) -> Settings:
    """`own` is the result of the type's `write`, which may have told the other layers apart."""
    known = model_type.layer_types
    if not any(known.values()):
        return {}
    listed = {layer: kind for kind, key in known.items() if key for layer in getattr(model, key)}
    others = own.get("layer_types") or [next((kind for kind, key in known.items() if not key), FULL)] * model.layers
    return {"layer_types": [listed.get(layer, kind) for layer, kind in enumerate(others)]}


def context_length(model_type: ModelType, given: Settings) -> int:
    """As a `config.json` states it, or else 0."""
    length = model_type.filled(given)["max_position_embeddings"]
    return length if isinstance(length, int) else 0


def layer_numbers(found: Settings) -> range:
    if (count := positive(found, "num_hidden_layers")) > MOST_LAYERS:
        raise InputError(f"num_hidden_layers is {count}. It must be at most {MOST_LAYERS}.")
    return range(count)


def read_layer_types(found: Settings, is_global: Callable[[int], bool]) -> Settings:
    """Our window and its exceptions. `is_global` is the model's rule for a file with no `layer_types`."""
    layers, kinds = layer_numbers(found), found.get("layer_types")
    if kinds is not None and len(kinds) != len(layers):
        raise InputError(f"layer_types has {len(kinds)} entries, for num_hidden_layers={len(layers)}.")
    whole = tuple(n for n in layers if (is_global(n) if kinds is None else kinds[n] != SLIDING))
    if len(whole) == len(layers) or found.get("sliding_window") is None:
        return {"sliding_window": None, "global_layers": ()}
    return {"sliding_window": found["sliding_window"], "global_layers": whole}


def write_layer_types(model: ModelConfig) -> Settings:
    kinds = [LAYER_TYPES[window is not None] for window in model.windows]
    return {"layer_types": kinds} | ({"sliding_window": model.sliding_window} if model.sliding_window else {})
