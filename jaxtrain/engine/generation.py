"""The stages of `generate`. JAX is imported late, so that `--help` stays quick."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import ModelConfig
from jaxtrain.engine.published_model import is_published, published_config
from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.generation import GENERATION_FILE, Decoding, generation_settings, read_decoding
from jaxtrain.settings.section import Settings
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer

MOST_TOKENS = 1 << 20


class TextModel(NamedTuple):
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


def open_model(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> TextModel:
    model = (_published if is_published(run) else _trained)(run, step, tokenizer, notify)
    return model._replace(config=model.config.without_predictors)


def decoding_of(model: TextModel, prompt_tokens: int, given: Settings) -> Decoding:
    if model.generation is None:
        return Decoding(**given)
    try:
        decoding = read_decoding(model.generation, prompt_tokens, given)
    except InputError as error:
        raise InputError(f"{model.config.init_from}/{GENERATION_FILE}: {error}") from None
    return dataclasses.replace(decoding, max_tokens=min(decoding.max_tokens, MOST_TOKENS))


def draw_tokens(
    model: TextModel, weights: Any, prompt_ids: list[int], decoding: Decoding, seed: int, stops: list[int]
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


def _by_length(model: TextModel, longest: int) -> list[tuple[ModelConfig, int]]:
    """The model, and up to what length it holds. For a published LongRoPE, a long text is read again as such."""
    stretch = model.config.rope_scaling
    if model.generation is None or not stretch or stretch.type != "longrope":
        return [(model.config, longest)]
    short, long = (
        model.config.model_copy(update={"rope_scaling": stretch.model_copy(update={"long": is_long})})
        for is_long in (False, True)
    )
    return [(short, min(longest, stretch.original_max_positions + 1)), (long, longest)]


def _trained(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> TextModel:
    checkpoint = find_checkpoint(run, step, notify=notify)
    from jaxtrain.checkpoints.trained_tokenizer import as_trained, stop_ids
    from jaxtrain.data import load_tokenizer

    def load(dtype: str) -> Any:
        from jaxtrain.engine.sampling import load_weights

        return load_weights(checkpoint, dtype)

    codec = as_trained(checkpoint, load_tokenizer(checkpoint.choose_tokenizer(tokenizer, notify)))
    config, origin = checkpoint.config, checkpoint.manifest["origin"]
    return TextModel(
        config.model, codec, stop_ids(codec, origin), load, checkpoint.step, None if origin else config.data.seq_len
    )


def _published(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> TextModel:
    from jaxtrain.checkpoints.trained_tokenizer import stop_ids
    from jaxtrain.data import load_tokenizer
    from jaxtrain.data.loader.sources import tokenizer_of_model

    model = published_config(run, step).model
    assert model.init_from
    if not (tokenizer := tokenizer or tokenizer_of_model(model.init_from)):
        raise InputError(f"{run} holds no tokenizer. Name its own with --tokenizer.")
    from jaxtrain.engine.sampling import import_weights
    from jaxtrain.huggingface.weights.origin import describe_origin

    codec, origin = load_tokenizer(tokenizer), describe_origin(model, notify)
    load = functools.partial(import_weights, model)
    return TextModel(model, codec, stop_ids(codec, origin), load, generation=generation_settings(origin))


def encode_prompt(tokenizer: "Tokenizer", prompt: str, chat: bool, system: str | None) -> list[int]:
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


def check_prompt(model: TextModel, ids: list[int], max_tokens: int, notify: Notify) -> None:
    if not ids:
        raise InputError("--prompt is empty, and the tokenizer has no start token. Give a word or more.")
    if max(ids) >= model.config.vocab:
        raise InputError(
            f"the prompt has the token {max(ids)}, which is outside model.vocab={model.config.vocab}. It was trained "
            "on ids that did not come from its tokenizer; name the right one with --tokenizer."
        )
    if model.positions and len(ids) + max_tokens > model.positions:
        notify(f"This may run past the {model.positions} positions that the run trained on.")
