"""Finds the tokens that a new run's first weights have not learnt. Under LoRA, their rows train too."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np

from jaxtrain.checkpoints.arrays import open_weight
from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.checkpoints.trained_tokenizer import as_trained, stop_ids
from jaxtrain.config import Config
from jaxtrain.config.adapter_defaults import tables_are_frozen
from jaxtrain.data import Sources, Tokenizer, load_tokenizer
from jaxtrain.data.loader.sources import tokenizer_of_model
from jaxtrain.data.loader.token_census import Census, census
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.architectures import architecture_of
from jaxtrain.huggingface.peft.saved_lora import SavedLora
from jaxtrain.huggingface.weights.origin import describe_origin
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.model.token_rows import read_rows
from jaxtrain.settings.number_ranges import Ranges, members, ranges_of, spelled

ReadTable = Callable[..., np.ndarray]
# Rows that never trained all drift the same way, or stay at zero or at the mean. Of the table's spread, SmolLM2-135M's
# chat tokens lie 0.03 from another row before its tuning and 0.17 after it, and 99% of a sample of others over 0.4.
ALIKE = 0.1
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class _Start:
    """The model that a run starts from."""

    reader: Callable[[str], ReadTable]
    tokenizer: Tokenizer | None
    origin: dict | None
    added_rows: range = range(0)
    """Those that `model.vocab` adds."""
    training: Collection[int] = ()
    """The tokens whose rows its adapters train already."""


def tokens_to_train(config: Config, sources: Sources, parent: Checkpoint | None) -> Ranges | None:
    """The default of `lora.tokens`."""
    if tables_are_frozen(config) or not (parent or config.model.init_from):
        return config.lora.tokens
    start, tokenizer = _of_parent(config, parent) if parent else _of_import(config), sources.tokenizer
    newer = range(start.tokenizer.vocab_size if start.tokenizer else tokenizer.vocab_size, tokenizer.vocab_size)
    seen = census(sources, {*tokenizer.added_ids, *newer, *start.added_rows}, config.model.vocab)
    # Rows that only pad the table stay out, since PEFT grows a table to the size of the tokenizer.
    new = {token for token in start.added_rows if token < tokenizer.vocab_size or token in seen.all}
    words = {token for token in seen.all & tokenizer.added_ids if not tokenizer.is_space(token)}
    known = words & _in_use(start, tokenizer)
    chosen = {*start.training, *new, *seen.all.intersection(newer), *(words - known)}
    return ranges_of(chosen | _alike_in_tables(config, start, seen, known - chosen)) or None


def check_added_rows_train(config: Config, sources: Sources) -> None:
    """They start almost equal, so the model could never tell them apart."""
    blueprint = blueprint_of(config.model, config.tuning)
    frozen = [name for name in (blueprint.embedding, blueprint.head) if not blueprint.trained_part(name)]
    if not (config.model.init_from and config.train.freeze and frozen) or config.checkpoint.load:
        return
    added = range(architecture_of(config.model.init_from)["vocab"], config.model.vocab)
    if added and not config.lora.init_from and (seen := census(sources, added, config.model.vocab).all):
        raise InputError(
            f"the data has the tokens {spelled(ranges_of(seen))[:80]}, which model.vocab={config.model.vocab} adds, "
            f"but {frozen[0]} is frozen, so they could not be learnt. Leave it out of train.freeze."
        )


def _of_import(config: Config) -> _Start:
    model, adapters = config.model, config.lora.init_from
    assert model.init_from
    own = None
    with contextlib.suppress(InputError):  # The run may name another.
        own = load_tokenizer(spec) if (spec := tokenizer_of_model(model.init_from)) else None
    return _Start(
        StoredModel(model, adapters).reader,
        own,
        describe_origin(model, adapters=adapters),
        range(architecture_of(model.init_from)["vocab"], model.vocab),
        members(SavedLora(adapters).tokens) if adapters else (),
    )


def _of_parent(config: Config, parent: Checkpoint) -> _Start:
    before = parent.config.tuning
    keeps_adapters = dataclasses.replace(config.tuning, tokens=before.tokens) == before
    return _Start(
        functools.partial(open_weight, parent),
        as_trained(parent, load_tokenizer(parent.tokenizer_spec)),
        parent.manifest["origin"],
        training=members(before.tokens) if keeps_adapters else (),
    )


def _in_use(start: _Start, tokenizer: Tokenizer) -> set[int]:
    """The model's start and stop tokens; and if it stops where its template ends a reply, that template's tokens."""
    own = start.tokenizer or tokenizer
    declared = {*stop_ids(own, start.origin), *own.start_ids, *own.encode_texts([own.bos_token])[0].tolist()}
    is_chat_model = start.tokenizer and own.turn_end_ids and declared.issuperset(own.turn_end_ids)
    return declared | (own.template_ids if is_chat_model else set())


def _alike_in_tables(config: Config, start: _Start, seen: Census, tokens: set[int]) -> set[int]:
    """A token that is only read needs no row of the head, and one that is only written none of the embedding."""
    blueprint = blueprint_of(config.model)
    uses = {blueprint.embedding: seen.inputs, blueprint.head: seen.targets} | (
        {blueprint.head: seen.all} if blueprint.head == blueprint.embedding else {}
    )
    needed = {name: sorted(tokens & used) for name, used in uses.items()}
    return {
        token for name, ids in needed.items() if ids for token in alike(start.reader(name), config.model.vocab, ids)
    }


def alike(read: ReadTable, vocab: int, ids: list[int]) -> list[int]:
    """Those of the sorted ids whose rows are almost another token's, zero or the mean."""
    rows = read_rows(read, ranges_of(ids)).astype(np.float32)
    lengths = np.square(rows).sum(1)
    nearest, total, squares = lengths, np.zeros(rows.shape[1]), 0.0
    for first in range(0, vocab, _ROWS_AT_ONCE):
        block_ids = np.arange(first, min(first + _ROWS_AT_ONCE, vocab))
        block = read((slice(first, first + len(block_ids)), slice(None))).astype(np.float32)
        block_lengths = np.square(block).sum(1)
        distances = lengths[:, None] + block_lengths - 2 * rows @ block.T
        nearest = np.minimum(nearest, np.where(np.equal.outer(ids, block_ids), np.inf, distances).min(1))
        total, squares = total + block.sum(0), squares + float(block_lengths.sum())
    mean = total / vocab
    nearest = np.minimum(nearest, np.square(rows - mean).sum(1))
    return np.array(ids)[nearest <= ALIKE**2 * (squares / vocab - mean @ mean)].tolist()
