"""The tokens with which a run's replies end, and on which its model should therefore stop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrain.data.raw.records import NO_LOSS
from jaxtrain.data.store.shards import Corpus, LazyArray, Shard
from jaxtrain.data.tokenising.stops import ending, going_on, inside_replies
from jaxtrain.data.tokenising.tokenizer import Tokenizer

_BLOCK_TOKENS = 1 << 17
# How many blocks of a large shard are read, spread evenly: to find the tokens that end replies, and to check them. The
# check reads more, since a single reply that continues after such a token rules it out.
_BLOCKS_FOR_ENDS, _BLOCKS_FOR_ALL = 64, 1024


def stop_tokens(shards: Sequence[Shard], tokenizer: Tokenizer, holds_chats: bool) -> set[int]:
    """The template's end of a final reply, and each added token that ends a reply and from which none goes on.

    The labels say so for chats and ready-made ids alike.
    """
    labelled = [shard for shard in shards if shard.labels is not None]
    ends = set(tokenizer.reply_end_ids)
    for labels in label_blocks(labelled, _BLOCKS_FOR_ENDS):
        ends |= ending(labels, tokenizer)
    if not (holds_chats or ends - {tokenizer.eos_id}):
        return set()
    certain = {token for token in tokenizer.turn_end_ids if holds_chats or token in ends}
    doubtful = ends - certain - {tokenizer.eos_id}
    doubtful -= inside_replies(tokenizer) if doubtful else set()
    for labels in label_blocks(labelled, _BLOCKS_FOR_ALL) if doubtful else ():
        if not (doubtful := doubtful - going_on(labels, doubtful, tokenizer)):
            break
    return certain | doubtful


def label_blocks(shards: Sequence[Shard], most: int = _BLOCKS_FOR_ALL, of_tokens: bool = False) -> Iterator[np.ndarray]:
    """Each shard's labels, or its tokens if it has none, with a gap after each document."""
    for shard in shards:
        stride = max(_BLOCK_TOKENS, (shard.stop - shard.start) // most)
        for start in range(shard.start, shard.stop, stride):
            stop = min(start + _BLOCK_TOKENS + 64, shard.stop)  # With an overlap, to see what follows each token.
            ends = np.append(shard.ends_between(start, stop), [stop] * (stop == shard.stop)).astype(np.int64)
            labels = (shard.tokens if of_tokens or shard.labels is None else shard.labels)[start:stop]
            yield np.insert(labels.astype(np.int64), ends - start, NO_LOSS)


def with_final_ends(corpus: Corpus, tokenizer: Tokenizer) -> Corpus:
    """Where an earlier reply ends with a token that cannot be a stop, its label is the end of a final reply.

    gpt-oss's template ends an earlier answer as it ends the reasoning. A model that learnt that would never stop.
    """
    earlier, final = tokenizer.earlier_turn_end_ids, tokenizer.turn_end_ids
    if not (earlier and final) or earlier == final or earlier[0] not in inside_replies(tokenizer):
        return corpus
    shards = [
        shard if shard.labels is None else replace(shard, labels=_Relabelled(shard.labels, earlier[0], final[0]))
        for shard in corpus.shards
    ]
    return replace(corpus, shards=shards)


class _Relabelled:
    """Labels in which one token is replaced by another wherever it comes last before a gap. It takes slices only."""

    def __init__(self, labels: LazyArray, old: int, new: int) -> None:
        self._labels, self._old, self._new = labels, old, new

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, key: slice) -> Any:
        start, stop, _ = key.indices(len(self))
        labels = self._labels[start : stop + 1].copy()
        labels[:-1][(labels[:-1] == self._old) & (labels[1:] == NO_LOSS)] = self._new
        return labels[: stop - start]
