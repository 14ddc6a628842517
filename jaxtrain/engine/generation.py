"""The stages of `generate`. JAX is imported late, so that `--help` stays quick."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import MeshShape, ModelConfig, read_saved_config
from jaxtrain.engine import devices
from jaxtrain.engine.published_model import is_published, published_config
from jaxtrain.errors import InputError, naming
from jaxtrain.huggingface.configs.generation import GENERATION_FILE, Decoding, generation_settings, read_decoding
from jaxtrain.job import backend
from jaxtrain.job.launchers import Process
from jaxtrain.settings.data import absolute
from jaxtrain.settings.section import Settings
from jaxtrain.settings.versions import VERSION
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer
    from jaxtrain.engine.continuing import PlacedModel, Reader, Rules

MOST_TOKENS = 1 << 20


class TextModel(NamedTuple):
    config: ModelConfig
    tokenizer: "Tokenizer"
    stop_ids: list[int]
    open_weights: Callable[[], "Reader"]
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


def place(
    model: TextModel, dtype: str, mesh: str | None, platform: str, process: Process, notify: Notify
) -> "PlacedModel":
    """With no mesh, one process takes one device."""
    shape = MeshShape.parse(mesh or ("dp=1" if process.count == 1 else "dp=-1"))
    if shape.auto:
        raise InputError(
            "--mesh auto plans only training. Name the axes: --mesh tp=8, say, spreads a model over 8 GPUs."
        )
    # The rows' sizes only have to pass the checks of a layout.
    rows = {
        "data": {"seq_len": 128 * abs(shape.tp * shape.cp)},
        "train": {"precision": dtype, "micro_batch": 1, "pad_batch": True},
    }
    layout = {"mesh": str(shape), "parallel": {"zero": 0}}
    config = read_saved_config({"version": VERSION, "model": model.config.model_dump(mode="json"), **rows, **layout})
    if mesh or process.count > 1:
        config = devices.start(config, platform, notify, process)
    else:
        backend.connect(platform, process, config.cluster, 1, notify)
    from jaxtrain.engine.continuing import PlacedModel

    return PlacedModel(config, backend.ordered(config), model.open_weights())


def rules_for(model: TextModel, decoding: Decoding, are_chats: bool, batch: int | None) -> "Rules":
    from jaxtrain.engine.continuing import Rules

    stops, is_published = (
        model.stop_ids + (model.tokenizer.turn_end_ids if are_chats else []),
        model.generation is not None,
    )
    # transformers also draws the ids that only pad the vocabulary.
    return Rules(decoding, stops, None if is_published else model.tokenizer.vocab_size, batch, is_published)


def _trained(run: str | Path, step: int | None, tokenizer: str | None, notify: Notify) -> TextModel:
    checkpoint = find_checkpoint(run, step, notify=notify)
    from jaxtrain.checkpoints.trained_tokenizer import as_trained, stop_ids
    from jaxtrain.data import load_tokenizer

    def load() -> "Reader":
        from jaxtrain.checkpoints.arrays import open_weight

        return functools.partial(open_weight, checkpoint)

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
    from jaxtrain.huggingface.weights.origin import describe_origin
    from jaxtrain.huggingface.weights.stored_model import StoredModel

    codec, origin = load_tokenizer(tokenizer), describe_origin(model, notify)
    stops, generation = stop_ids(codec, origin), generation_settings(origin)
    return TextModel(model, codec, stops, lambda: StoredModel(model).reader, generation=generation)


class Question(NamedTuple):
    ids: list[int]
    is_chat: bool
    name: str = "the prompt"


def encode_prompt(tokenizer: "Tokenizer", prompt: str, chat: bool, system: str | None) -> Question:
    if re.search("[\ud800-\udfff]", prompt):
        raise InputError("--prompt is not valid Unicode. Set the terminal to UTF-8.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    ids = tokenizer.chat_prompt([*opening, {"role": "user", "content": prompt}]) if chat else tokenizer.encode(prompt)
    if not ids:
        raise InputError("--prompt is empty, and the tokenizer has no start token. Give a word or more.")
    return Question(ids, chat)


def encode_file(
    tokenizer: "Tokenizer", path: str | Path, chat: bool, system: str | None, encoding: str
) -> list[Question]:
    from jaxtrain.data.raw.files import find_files
    from jaxtrain.data.raw.records import ReadOptions
    from jaxtrain.data.tokenising.prompts import read_prompts

    options = ReadOptions("prompt", rows="prompts", encoding=encoding)
    with naming("--prompts"):
        prompts, _ = read_prompts(find_files([absolute(path)], None, options).files, tokenizer, options, chat, system)
    return [Question(it.ids.tolist(), it.is_chat, f"the prompt at {it.place}") for it in prompts]


def check_system(tokenizer: "Tokenizer", system: str) -> None:
    if re.search("[\ud800-\udfff]", system):
        raise InputError("--system is not valid Unicode. Set the terminal to UTF-8.")
    if encode_prompt(tokenizer, "?", True, system) == encode_prompt(tokenizer, "?", True, system + "?"):
        raise InputError("--system has no effect: the chat template prints no system message. Put it in the prompt.")


def check_prompts(model: TextModel, questions: Sequence[Question], max_tokens: int, notify: Notify) -> None:
    for ids, _, name in questions:
        if max(ids) >= model.config.vocab:
            raise InputError(
                f"{name} has the token {max(ids)}, which is outside model.vocab={model.config.vocab}. It was trained "
                "on ids that did not come from its tokenizer; name the right one with --tokenizer."
            )
    if model.positions and max(len(it.ids) for it in questions) + max_tokens > model.positions:
        notify(f"This may run past the {model.positions} positions that the run trained on.")
