"""A shard without its overlong documents and its equal pairs, or with only long ones' beginnings. Nothing is copied."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.raw.records import NO_LOSS
from jaxtrain.data.store.shards import LazyArray, Shard


class Trimmed(NamedTuple):
    shard: Shard | None
    """None if nothing is left."""
    dropped: int
    truncated: int
    equal: int = 0


class _WithoutGaps:
    """A column less some ranges. It takes slices only."""

    def __init__(self, column: LazyArray, kept: np.ndarray) -> None:
        self._column, self._starts = column, kept[:, 0]
        self._firsts = np.append(0, np.cumsum(kept[:, 1] - kept[:, 0]))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, key: slice) -> Any:
        start, stop, _ = key.indices(len(self))
        parts = [self._column[0:0]]
        while start < stop:
            run = int(np.searchsorted(self._firsts, start, side="right")) - 1
            end, shift = min(stop, int(self._firsts[run + 1])), int(self._starts[run] - self._firsts[run])
            parts.append(self._column[start + shift : end + shift])
            start = end
        return np.concatenate(parts)


def trim(shard: Shard, limit: int, truncate: bool, drop_equal: bool = False) -> Trimmed:
    """Truncating drops a document too, if none of its loss is left. Each of the two sides of a pair needs some."""
    edges = np.concatenate([[shard.start], *(ends[1:] for ends in shard.scan_ends())])
    overlong = np.flatnonzero(np.diff(edges) > limit)
    if shard.sides is not None:
        edges = np.append(shard.start, shard.sides[2 * shard.documents.start : 2 * shard.documents.stop])
    starts = edges[:-1].reshape(len(shard.documents), -1)
    lengths = np.diff(edges).reshape(starts.shape)
    kept = lengths.copy()
    for document in overlong:
        cut = _cut_to(lengths[document], limit)
        has_loss = truncate and all(map(_has_loss, [shard] * len(cut), starts[document], cut))
        kept[document] = cut if has_loss else 0
    dropped = int((kept[overlong, 0] == 0).sum())
    equal = _equal_pairs(shard, starts, kept) if drop_equal else []
    if not (len(overlong) or equal):
        return Trimmed(shard, 0, 0)
    kept[equal] = 0
    if not kept.any():
        return Trimmed(None, dropped, 0, len(equal))
    gaps = np.stack([starts + kept, starts + lengths], axis=-1)[kept < lengths]
    runs = np.concatenate([[shard.start], gaps.ravel(), [shard.stop]]).reshape(-1, 2)
    ends = np.cumsum(kept[kept[:, 0] > 0]).reshape(-1, kept.shape[1])
    smaller = replace(
        shard,
        tokens=_WithoutGaps(shard.tokens, runs),
        labels=None if shard.labels is None else _WithoutGaps(shard.labels, runs),
        weights=None if shard.weights is None else _WithoutGaps(shard.weights, runs),
        ends=ends[:, -1],
        sides=None if shard.sides is None else ends.ravel(),
        start=0,
        stop=int(ends[-1, -1]),
        longest=None,
    )
    return Trimmed(smaller, dropped, int((kept[overlong, 0] > 0).sum()), len(equal))


def _equal_pairs(shard: Shard, starts: np.ndarray, lengths: np.ndarray) -> list[int]:
    """They give no gradient, but would count in the mean loss and accuracy."""
    as_long = np.flatnonzero((lengths[:, 0] == lengths[:, 1]) & (lengths[:, 0] > 0)).tolist()
    return [
        pair
        for pair in as_long
        if np.array_equal(*(shard.tokens[start : start + lengths[pair, 0]] for start in starts[pair]))
    ]


def _cut_to(lengths: np.ndarray, limit: int) -> np.ndarray:
    """A pair's sides get equal room, and what the shorter does not need goes to the longer."""
    return np.minimum(lengths, limit if len(lengths) == 1 else max(limit // 2, limit - lengths.min()))


def _has_loss(shard: Shard, start: int, length: int) -> bool:
    return shard.labels is None or bool((shard.labels[start + 1 : start + length] != NO_LOSS).any())
