"""A row length that holds each chat and pair whole, since an answer must not be trained without its question."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.prompt_rows import length_for
from jaxtrain.data.loader.rows import too_long
from jaxtrain.data.loader.sources import OpenSource
from jaxtrain.data.raw.records import NO_LOSS
from jaxtrain.data.store.shards import Shard
from jaxtrain.errors import InputError
from jaxtrain.huggingface import architectures

# A model from scratch has no context of its own. Longer rows than these need a layout that was chosen for them.
CONTEXT_FROM_SCRATCH = 8192
# The same for every mesh, since the layout must not change the rows.
_MULTIPLE = 128


def fitting_length(config: Config, sources: Sequence[OpenSource], may_grow: bool) -> int:
    """`data.seq_len`, or more if it may grow. Raises if that would cut what `data.long_documents` says nothing of."""
    seq_len, policy = config.data.seq_len, config.data.long_documents
    if policy not in (None, "error") and not may_grow:
        return seq_len
    if asking := [each.corpus for each in sources if each.corpus and each.corpus.shards[0].prompts]:
        needed = max(length_for(corpus, config) for corpus in asking)
        return min(max(seq_len, _context(config)), _with_little_padding(needed, config)) if may_grow else seq_len
    shards = [shard for each in sources if each.corpus for shard in each.corpus.shards if shard.holds_examples]
    # A document's last token is no input, so a row has room for one more than its length.
    found = [(lengths, first, shard) for shard in shards for first, lengths in _examples_over(shard, seq_len + 1)]
    if not found:
        return seq_len
    most = max(seq_len, _context(config)) if may_grow else seq_len
    lengths, first, shard = max(found, key=lambda each: each[0].max())
    if (longest := int(lengths.max())) > most + 1 and policy in (None, "error"):
        known, origin = shard.longest_document()
        origin = origin if known == longest else f"{shard.name}, document {first + lengths.argmax() + 1}"
        error = too_long(longest, origin, most, shard.sides is not None)
        raise InputError(f"{error} Unset, it grows only to the model's context." if may_grow else str(error))
    if policy == "drop":
        longest = max(int(each[each <= most + 1].max(initial=0)) for each, _, _ in found)
    return min(most, max(seq_len, -(-(longest - 1) // _MULTIPLE) * _MULTIPLE))


def _with_little_padding(needed: int, config: Config) -> int:
    """Each reply fills a row of its own, so at most an eighth is added, unless the mesh needs more."""
    multiple = min(max(2 ** (needed - 1).bit_length() // 16, 8), _MULTIPLE)
    return needed + -needed % math.lcm(
        multiple, max(config.mesh.tp, 1) * (2 * config.mesh.cp if config.mesh.cp > 1 else 1)
    )


def _context(config: Config) -> int:
    return (config.model.init_from and architectures.context_of(config.model.init_from)) or CONTEXT_FROM_SCRATCH


def _examples_over(shard: Shard, limit: int) -> Iterator[tuple[int, np.ndarray]]:
    """Blocks of documents: the first one's index and their lengths, with 0 for all but the prompted ones over `limit`.

    Text in the same store may be split. It differs from a prompt in having a loss from its second token on.
    """
    if shard.longest_document()[0] <= limit:
        return
    labels: Any = getattr(shard.labels, "unchecked", shard.labels)
    first = shard.documents.start
    for ends in shard.scan_ends():
        lengths = np.diff(ends)
        lengths[lengths <= limit] = 0
        if shard.sides is None:
            over = np.flatnonzero(lengths)
            lengths[over[labels[ends[over] + 1] != NO_LOSS]] = 0
        if lengths.any():
            yield first, lengths
        first += len(lengths)
