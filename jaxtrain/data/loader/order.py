"""The rows and their batches, as Grain data sets: each a function of the seed and an index, with no table in memory."""

import contextlib
import functools
import hashlib
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import grain

from jaxtrain.config import Config
from jaxtrain.data.loader.rows import RowArrays, collate
from jaxtrain.objectives.objective import ReadRows
from jaxtrain.objectives.registry import objective_of

_MASK = (1 << 64) - 1
_ROUNDS = 8
PREFETCHED = 2


class ShuffledEpochs(grain.MapDataset):
    """Repeats its parent without end, in a new order each epoch.

    Grain's own `shuffle` (0.2.19) repeats one of 65,537 elements and loses another, takes milliseconds an element on a
    small data set, and gives one seed's second epoch the order of the next seed's first.
    """

    def __init__(self, parent: grain.MapDataset, key: str) -> None:
        super().__init__(parent)
        self._key, self._size = key, len(parent)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, place = divmod(index, self._size)
        return self._parent[permute(place, self._size, _round_keys(self._key, epoch))]


@functools.lru_cache(maxsize=1024)
def _round_keys(key: str, epoch: int) -> tuple[int, ...]:
    return struct.unpack(f"<{_ROUNDS}Q", hashlib.shake_128(f"{epoch} {key}".encode()).digest(8 * _ROUNDS))


def permute(index: int, size: int, keys: Sequence[int]) -> int:
    """A Feistel network permutes the next power of four; applied again until in range, it permutes `range(size)`."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for key in keys:
            mixed = ((right ^ key) * 0x9E3779B97F4A7C15) & _MASK
            left, right = right, left ^ (((mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9) & _MASK) >> (64 - half)
        index = left << half | right
        if index < size:
            return index


def drawn(total: int, weights: Sequence[int]) -> list[int]:
    """How many of the first `total` rows each source gives. No count ever falls as `total` grows."""
    if len(weights) == 1 or not total:
        return [total] * len(weights)
    # Halving the sources, rather than peeling them off one by one, keeps every count within log2(sources) of its share.
    middle = len(weights) // 2
    first = total * sum(weights[:middle]) // sum(weights)
    return drawn(first, weights[:middle]) + drawn(total - first, weights[middle:])


class Mixture(grain.transforms.DatasetSelectionMap):
    """Says which source, and which of its rows, each row of one step is."""

    def __init__(self, cursors: Sequence[int], weights: Sequence[int], rows: int) -> None:
        self._weights, self._rows, self._first = weights, rows, sum(cursors)
        # The pattern goes on from the run's row count, so a change of weights needs nothing but the cursors.
        self._offsets = [cursor - count for cursor, count in zip(cursors, drawn(self._first, weights), strict=True)]

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Halves the sources as `drawn` does, to find the one whose count rises at this row."""
        place, low, high = self._first + index, 0, len(self._weights)
        while high - low > 1:
            middle = low + (high - low) // 2
            share, whole = sum(self._weights[low:middle]), sum(self._weights[low:high])
            before = place * share // whole
            if (place + 1) * share // whole > before:
                place, high = before, middle
            else:
                place, low = place - before, middle
        return low, self._offsets[low] + place

    @property
    def next_cursors(self) -> list[int]:
        counts = drawn(self._first + self._rows, self._weights)
        return [offset + count for offset, count in zip(self._offsets, counts, strict=True)]


def once(*sources: Any) -> grain.MapDataset:
    """Every row of each source in turn."""
    parts = [grain.MapDataset.source(rows) for rows in sources]
    return parts[0] if len(parts) == 1 else grain.MapDataset.concatenate(parts)


def endless(rows: Any, key: str | None) -> grain.MapDataset:
    """A source's rows, epoch after epoch; shuffled if there is a key."""
    source = once(rows)
    return source.repeat() if key is None else ShuffledEpochs(source, key)


def steps(first: int, last: int) -> grain.MapDataset:
    return grain.MapDataset.range(first, last + 1)


def mixed(sources: Sequence[grain.MapDataset], mixture: Mixture) -> grain.MapDataset:
    return grain.MapDataset.select_from_datasets(sources, mixture)


def each_repeated(rows: grain.MapDataset, times: int) -> grain.MapDataset:
    return rows if times == 1 else grain.MapDataset.range(len(rows) * times).map(lambda index: rows[index // times])


def reader(rows: grain.MapDataset, config: Config) -> Callable[[int, int], RowArrays]:
    """A function that batches the rows [start, stop) and touches no others. Those past the end are padding."""
    numbered = bool(objective_of(config).columns)

    def read(start: int, stop: int) -> RowArrays:
        lay_out = functools.partial(
            collate, count=stop - start, seq_len=config.data.seq_len, vocab=config.model.vocab, numbered=numbered
        )
        chosen = rows[start:stop]
        return chosen.batch(stop - start, batch_fn=lay_out)[0] if len(chosen) else lay_out([])

    return read


def in_batches(count: int, read: ReadRows, rows: int) -> grain.MapDataset:
    """For each batch of so many of `count` rows, a function that reads its rows [start, stop)."""
    firsts = grain.MapDataset.range(0, count, rows)
    return firsts.map(lambda first: lambda start, stop: read(first + start, first + stop))


def prefetching(batches: grain.MapDataset, ahead: bool = True) -> contextlib.closing[Any]:
    """An iterator that makes them on Grain's thread. An error in making one is raised when that one is asked for."""
    in_order = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    prefetched = grain.experimental.ThreadPrefetchIterDataset(in_order, prefetch_buffer_size=PREFETCHED * ahead)
    return contextlib.closing(prefetched.__iter__())
