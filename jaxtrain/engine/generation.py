"""`generate`: from a model and a prompt to text. JAX is imported late, so that `--help` stays quick."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxtrain.checkpoints.folders import find_checkpoint, to_stderr
from jaxtrain.config import ModelConfig
from jaxtrain.engine.published_model import is_published, published_config
from jaxtrain.errors import InputError
from jaxtrain.hub.config_values import Settings
from jaxtrain.hub.generation import GENERATION_FILE, Decoding, generation_settings, read_decoding
from jaxtrain.job import backend
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer

DTYPES = ("fp32", "bf16")
MOST_TOKENS = 1 << 20


class _Model(NamedTuple):
    config: ModelConfig
    tokenizer: "Tokenizer"
    stop_ids: list[int]
    load: Callable[[str], Any]
    """From a dtype to the weights."""
    step: int = 0
    positions: int | None = None
    """The most that it has ever seen, if that is known."""
    generation: Settings | None = None
    """Of a Hugging Face model: how transformers would draw its tokens."""


def generate(
    run: str | Path,
    prompt: str,
    *,
    step: int | None = None,
    chat: bool = False,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    dtype: str = "fp32",
    tokenizer: str | None = None,
    platform: str | None = None,
    on_text: Callable[[str], None] | None = None,
    notify: Notify = to_stderr,
) -> dict[str, Any]:
    """The `text` and `ids` that follow `prompt`, with `step`, `prompt_ids`, and whether an end token `finished` it.

    `run` is a run's folder, or a Hugging Face folder or name. With `chat` or a `system` message, the prompt is a
    user's message. `on_text` is given the text piece by piece, as it is made. A Hugging Face model's own generation
    settings apply where none is given.
    """
    for flag, value, valid, works in (
        ("--max-tokens", max_tokens, max_tokens is None or 1 <= max_tokens <= MOST_TOKENS, f"from 1 to {MOST_TOKENS}"),
        ("--temperature", temperature, temperature is None or 0 <= temperature < math.inf, "0 or more"),
        ("--top-k", top_k, top_k is None or top_k >= 1, "1 or more"),
        ("--top-p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("--seed", seed, seed >= 0, "0 or more"),
        ("--dtype", dtype, dtype in DTYPES, " or ".join(DTYPES)),
    ):
        if not valid:
            raise InputError(f"{flag} is {value}, and must be {works}.")
    platform = backend.choose_platform(platform)
    model = (_published if is_published(run) else _trained)(run, step, tokenizer, notify)
    codec, chat = model.tokenizer, chat or system is not None
    prompt_ids = _encode(codec, prompt, chat, system)
    given = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    decoding = _decoding(model, len(prompt_ids), {key: value for key, value in given.items() if value is not None})
    _check_prompt(model, prompt_ids, decoding.max_tokens, notify)
    backend.connect(platform, Process(), ClusterConfig(), 1, notify)
    stops = model.stop_ids + (codec.turn_end_ids if chat else [])
    # Some tokenizers drop the space at the start of what they decode, so the prompt's last token goes in front.
    context = prompt_ids[-1:] if not chat and "\ufffd" not in codec.decode(prompt_ids[-1:]) else []
    skipped, ids, shown = len(codec.decode(context)), [], 0
    for token in _tokens(model, model.load(dtype), prompt_ids, decoding, seed, stops):
        ids.append(token)
        if on_text:
            # A character may span tokens, and reads as U+FFFD until its last one is there.
            whole = codec.decode(context + ids)[skipped:].rstrip("\ufffd")
            on_text(whole[shown:])
            shown = max(shown, len(whole))
    text = codec.decode(context + ids)[skipped:]
    if on_text:
        on_text(text[shown:])
    finished = len(ids) < decoding.max_tokens
    return {"step": model.step, "text": text, "ids": ids, "prompt_ids": prompt_ids, "finished": finished}


def _decoding(model: _Model, prompt_tokens: int, given: Settings) -> Decoding:
    if model.generation is None:
        return Decoding(**given)
    try:
        decoding = read_decoding(model.generation, prompt_tokens, given)
    except InputError as error:
        raise InputError(f"{model.config.init_from}/{GENERATION_FILE}: {error}") from None
    return dataclasses.replace(decoding, max_tokens=min(decoding.max_tokens, MOST_TOKENS))


def _tokens(
    model: _Model, weights: Any, prompt_ids: list[int], decoding: Decoding, seed: int, stops: list[int]
) -> Iterator[int]:
    import numpy as np

    from jaxtrain.engine.sampling import Sampler, continue_ids

    sampler, ids = Sampler(decoding, np.random.default_rng(seed)), list(prompt_ids)
    # transformers also draws the ids that only pad the vocabulary.
    known_ids = model.tokenizer.vocab_size if model.generation is None else None
    for config, until in _by_length(model, len(ids) + decoding.max_tokens):
        if len(ids) < until:
            for token in continue_ids(config, weights, ids[:], sampler, until - len(ids), stops, known_ids):
                ids.append(token)
                yield token
        if len(ids) < until:
            return


def _by_length(model: _Model, longest: int) -> list[tuple[ModelConfig, int]]:
    """The model, and up to what length it holds. For a published LongRoPE, a long text is read again as such."""
    stretch = model.config.rope_scaling
    if model.generation is None or not stretch or stretch.type != "longrope":
        return [(model.config, longest)]
    short, long = (
        model.config.model_copy(update={"rope_scaling": stretch.model_copy(update={"long": is_long})})
        for is_long in (False, True)
    )
    return [(short, min(longest, stretch.original_max_positions + 1)), (long, longest)]


def _trained(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> _Model:
    checkpoint = find_checkpoint(run, step, notify=notify)
    from jaxtrain.checkpoints.trained_tokenizer import as_trained, stop_ids
    from jaxtrain.data import load_tokenizer

    def load(dtype: str) -> Any:
        from jaxtrain.engine.sampling import load_weights

        return load_weights(checkpoint, dtype)

    codec = as_trained(checkpoint, load_tokenizer(checkpoint.choose_tokenizer(tokenizer, notify)))
    config, origin = checkpoint.config, checkpoint.manifest["origin"]
    return _Model(
        config.model, codec, stop_ids(codec, origin), load, checkpoint.step, None if origin else config.data.seq_len
    )


def _published(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> _Model:
    from jaxtrain.checkpoints.trained_tokenizer import stop_ids
    from jaxtrain.data import load_tokenizer
    from jaxtrain.data.loader.sources import tokenizer_of_model

    model = published_config(run, step).model
    assert model.init_from
    if not (tokenizer := tokenizer or tokenizer_of_model(model.init_from)):
        raise InputError(f"{run} holds no tokenizer. Name its own with --tokenizer.")
    from jaxtrain.engine.sampling import import_weights
    from jaxtrain.huggingface.origin import describe_origin

    codec, origin = load_tokenizer(tokenizer), describe_origin(model, notify)
    load = functools.partial(import_weights, model)
    return _Model(model, codec, stop_ids(codec, origin), load, generation=generation_settings(origin))


def _encode(tokenizer: "Tokenizer", prompt: str, chat: bool, system: str | None) -> list[int]:
    for flag, text in (("--prompt", prompt), ("--system", system or "")):
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{flag} is not valid Unicode. Set the terminal to UTF-8.")
    if not chat:
        return tokenizer.encode(prompt)
    question = [{"role": "user", "content": prompt}]
    if system is None:
        return tokenizer.chat_prompt(question)
    ids, other = (
        tokenizer.chat_prompt([{"role": "system", "content": text}, *question]) for text in (system, system + "?")
    )
    if ids == other:
        raise InputError("--system has no effect: the chat template prints no system message. Put it in --prompt.")
    return ids


def _check_prompt(model: _Model, ids: list[int], max_tokens: int, notify: Notify) -> None:
    if not ids:
        raise InputError("--prompt is empty, and the tokenizer has no start token. Give a word or more.")
    if max(ids) >= model.config.vocab:
        raise InputError(
            f"the prompt has the token {max(ids)}, which is outside model.vocab={model.config.vocab}. It was trained "
            "on ids that did not come from its tokenizer; name the right one with --tokenizer."
        )
    if model.positions and len(ids) + max_tokens > model.positions:
        notify(f"This may run past the {model.positions} positions that the run trained on.")
