"""How transformers draws tokens for a model, by its `generation_config.json`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.values import at_least, integers, shown
from jaxtrain.settings.section import Settings

GENERATION_FILE = "generation_config.json"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_READ_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("suppress_tokens", "max_new_tokens", "max_length"),
)
# Keys that would change the tokens, and the values at which they do not. Null, and an empty list, never do.
_ONLY: Settings = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "dola_layers")),
    **dict.fromkeys(("stop_strings", "max_time", "watermarking_config")),
    "token_healing": False,
}
_ONLY_IN_SAMPLING: Settings = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The defaults are those for a run."""

    temperature: float = 0.8
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    max_tokens: int = 100


def generation_settings(origin: Mapping[str, Any]) -> Settings:
    """A model with no `generation_config.json` has them in its `config.json`."""
    keys = (*_TOKEN_KEYS, *_READ_KEYS, *_ONLY, *_ONLY_IN_SAMPLING)
    older = {key: value for key, value in origin.get("config", {}).items() if key in keys and value is not None}
    return origin.get("generation_config") or older


def read_decoding(settings: Settings, prompt_tokens: int, given: Mapping[str, Any]) -> Decoding:
    """`given` are the user's own values, which win. One that only bears on sampling asks for it."""
    found = {key: value for key, value in settings.items() if value not in (None, [])}
    asks_for_sampling = bool(given.keys() & {"temperature", "top_k", "top_p"})
    samples = given.get("temperature") != 0 and (asks_for_sampling or bool(found.get("do_sample")))
    for key, neutral in (_ONLY | (_ONLY_IN_SAMPLING if samples else {})).items():
        if key in found and (neutral is None or found[key] != neutral):
            raise InputError(f"{key}={shown(found[key])} is not implemented. Take it out, or generate in transformers.")
    counts = {"top_k": 50, "no_repeat_ngram_size": 0} | found
    read: Settings = {
        "temperature": _number(found, "temperature", 1.0, math.inf) if samples else 0.0,
        "top_k": at_least(0, counts, "top_k") or None,
        "top_p": _number(found, "top_p", 1.0, 1),
        "min_p": _number(found, "min_p", 0.0, 1),
        "repetition_penalty": _number(found, "repetition_penalty", 1.0, math.inf) or 1.0,
        "no_repeat_ngram_size": at_least(0, counts, "no_repeat_ngram_size"),
        "suppress_tokens": tuple(integers(found, "suppress_tokens")),
    }
    if "max_new_tokens" in found:
        read["max_tokens"] = at_least(1, found, "max_new_tokens")
    elif "max_length" in found and "max_tokens" not in given:
        if (left := at_least(1, found, "max_length") - prompt_tokens) < 1:
            raise InputError(f"max_length={found['max_length']} leaves no room after the prompt. Give --max-tokens.")
        read["max_tokens"] = left
    return Decoding(**read | dict(given))


def _number(found: Settings, key: str, default: float, most: float) -> float:
    value = found.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most or value == math.inf:
        raise InputError(
            f"{key} is {shown(value)}. It must be a number {'from 0 to 1' if most == 1 else 'of 0 or more'}."
        )
    return value
