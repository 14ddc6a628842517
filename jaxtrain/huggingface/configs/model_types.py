"""Translates between a Hugging Face `config.json` and the `model` settings, by a table that each family supplies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.balancing import OF_TRANSFORMERS, Balancing
from jaxtrain.huggingface.configs.quantization import QUANTIZATION, read_quantization
from jaxtrain.huggingface.configs.rope import FULL, LAYER_TYPES, ORIGINAL, read_rope, write_rope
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


class InputFirst(str):
    """The name of a tensor that holds its matrices as [input, output], unlike most in transformers."""


@dataclasses.dataclass(frozen=True)
class ModelType:
    """A `model_type` of transformers. The keys that all of them share, RoPE's among them, need no entry."""

    name: str
    architecture: str
    spellings: Sequence[Mapping[str, str]]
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
    imposed_tokenizer: tuple[str, Callable[[Settings], Settings]] | None = None
    """The class that `AutoTokenizer` uses for this type whatever the folder says, and the way out for a tokenizer
    that the class would change: from a `config.json` to that of another type. Its further tensors are zeros."""

    @property
    def stores_routing_bias(self) -> bool:
        return any("balance_bias" in name for name in self.spellings[0])

    def filled(self, given: Settings) -> Settings:
        """A `config.json` with the keys that it leaves out."""
        return _DEFAULTS | dict(self.defaults) | given


def read_model(given: Settings, model_type: ModelType, settings: type[ModelConfig]) -> Settings:
    """The `model` keys that a `config.json` describes."""
    found, keys = model_type.filled(given), _KEYS | dict(model_type.keys)
    handled = {*keys.values(), *model_type.dropped}
    refuse_unimplemented(found, {key: _ONLY[key] for key in _ONLY if key not in handled} | dict(model_type.only))
    read_quantization(found)
    kinds = found.get("layer_types")
    if kinds is not None and (not isinstance(kinds, list) or any(kind not in LAYER_TYPES for kind in kinds)):
        raise InputError(f"layer_types={shown(kinds)} is not implemented. Only full and sliding attention are.")
    if "experts" in keys:
        found[keys["experts"]] = found.get(_EXPERT_COUNT, found.get(keys["experts"]))
        positive(found, keys["experts"])
    if found.get("num_key_value_heads") is None:
        found["num_key_value_heads"] = found.get("num_attention_heads")
    if found.get("head_dim") is None:
        found["head_dim"] = positive(found, "hidden_size") // positive(found, "num_attention_heads")
    model = {ours: found.get(theirs) for ours, theirs in keys.items()}
    model |= read_rope(found, keys, model_type.defaults.get("rope_parameters"))
    model |= dict(model_type.always) | model_type.read(found)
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
    return found | model_type.write(model) | {"max_position_embeddings": length}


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
    whole = tuple(n for n in layers if (is_global(n) if kinds is None else kinds[n] == FULL))
    if len(whole) == len(layers) or found.get("sliding_window") is None:
        return {"sliding_window": None, "global_layers": ()}
    return {"sliding_window": found["sliding_window"], "global_layers": whole}


def write_layer_types(model: ModelConfig) -> Settings:
    kinds = [LAYER_TYPES[window is not None] for window in model.windows]
    return {"layer_types": kinds} | ({"sliding_window": model.sliding_window} if model.sliding_window else {})
