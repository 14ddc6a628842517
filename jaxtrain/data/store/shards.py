"""Tokens with their documents' ends, mapped from disk. Every tokenised format opens as these."""

import bisect
import functools
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxtrain.errors import InputError, as_bad_input

# Each holds a file descriptor, or two with its checksums, and a corpus may have thousands of files.
OPEN_MAPS = 256
SCAN_DOCUMENTS = 1 << 20


class LazyArray(Protocol):
    """Integers that can be indexed and sliced like an array, without being in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, key: Any, /) -> Any: ...


class MappedArray:
    """Of the file's `count` values, the last of every `step`."""

    def __init__(self, path: Path, dtype: str, count: int, offset: int = 0, step: int = 1) -> None:
        self.step = step
        self.path, self.dtype, self.count, self.offset = path, np.dtype(dtype), count, offset
        self.version = _version(path.stat())

    def __len__(self) -> int:
        return self.count // self.step

    def __getitem__(self, key: Any) -> Any:
        return kept_open(self)[key]

    @property
    def unchecked(self) -> np.ndarray:
        return kept_open(self)

    def open(self) -> np.ndarray:
        return self.map()[self.step - 1 :: self.step]

    def map(self) -> np.ndarray:
        """All `count` values, in a new map."""
        if not self.count:
            return np.empty(0, self.dtype)
        with as_bad_input(self.path, "It must stay readable during the run."), self.path.open("rb") as file:
            if _version(os.fstat(file.fileno())) != self.version:
                raise InputError(f"{self.path}: changed while in use. Start again once it is complete.")
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, self.dtype, self.count, self.offset)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=OPEN_MAPS)
def kept_open(column: Any) -> Any:
    return column.open()


class OrderedEnds:
    """Documents' ends that no checksum vouches for. Those that are read must lie in order between their neighbours."""

    def __init__(self, ends: LazyArray, tokens: int, complaint: str) -> None:
        self.unchecked, self._tokens, self._complaint = ends, tokens, complaint

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, key: int | slice) -> Any:
        start, stop, _ = (key if isinstance(key, slice) else slice(key, key + 1 or None)).indices(len(self))
        before = min(start, 1)
        ends = self.unchecked[start - before : stop + 1]
        is_short = not len(ends) or (stop + 1 >= len(self) and ends[-1] != self._tokens)
        if is_short or ends[0] < 0 or ends[-1] > self._tokens or (ends[1:] < ends[:-1]).any():
            raise InputError(self._complaint)
        return ends[before : before + stop - start] if isinstance(key, slice) else ends[before]


def _search(ends: LazyArray, token: int, first: int = 0) -> int:
    """How many ends are at or below the token.

    Its probes go unchecked. The answer rests only on the two ends around it, so the caller must read those.
    """
    # Not `searchsorted`, which would copy a whole unaligned array, as Megatron's are.
    return bisect.bisect_right(getattr(ends, "unchecked", ends), token, first)


@dataclass(frozen=True)
class Shard:
    """The tokens [start, stop) of one file."""

    name: str
    tokens: LazyArray
    ends: LazyArray
    """For each document of the file, the index after its last token."""
    start: int
    stop: int
    labels: LazyArray | None = None
    holds_examples: bool = False
    """Its documents are prompts with answers, which packing keeps in one row."""
    longest: tuple[int, str] | None = None
    """The length and the origin of the longest document, where the format records them."""
    sides: LazyArray | None = None
    """Where each document is a preference pair, which is never parted: the ends of its two sides."""
    weights: LazyArray | None = None
    prompts: Sequence[Any] = ()
    """Where each document is a prompt for the model to answer: those, with their rows' fields."""

    def document_at(self, token: int) -> int:
        document = _search(self.ends, token)
        self.ends[max(0, document - 1) : document + 1]
        return document

    @functools.cached_property
    def documents(self) -> range:
        return range(self.document_at(self.start), self.document_at(self.stop - 1) + 1)

    def document_span(self, document: int) -> tuple[int, int]:
        start = int(self.ends[document - 1]) if document else 0
        return max(start, self.start), min(int(self.ends[document]), self.stop)

    def ends_between(self, start: int, stop: int) -> np.ndarray:
        """The ends above `start` and up to `stop`, those inside pairs too."""
        ends = self.ends if self.sides is None else self.sides
        first = _search(ends, start)
        before = 1 if first else 0
        nearby = ends[first - before : first + 64][before:]
        if len(nearby) == 64 and nearby[-1] <= stop:
            nearby = ends[first : _search(ends, stop, first) + 1]
        return nearby[nearby <= stop]

    def scan_ends(self) -> Iterator[np.ndarray]:
        """Every end, in blocks that each begin with the end before them."""
        for first in self.documents[::SCAN_DOCUMENTS]:
            ends = self.ends[first : min(first + SCAN_DOCUMENTS, self.documents.stop)]
            yield np.concatenate([[self.document_span(first)[0]], np.minimum(ends, self.stop)], dtype=np.int64)

    def longest_document(self) -> tuple[int, str]:
        if self.longest:
            return self.longest
        longest, document, first = 0, 0, self.documents.start
        for ends in self.scan_ends():
            lengths = np.diff(ends)
            if lengths.max() > longest:
                longest, document = int(lengths.max()), first + int(lengths.argmax())
            first += len(lengths)
        return longest, f"{self.name}, document {document + 1}"


@dataclass(frozen=True)
class Corpus:
    """One source's shards."""

    shards: list[Shard]
    digest: str
    """Follows the content, not the files' names or times."""
    notes: list[str] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(shard.stop - shard.start for shard in self.shards)

    @property
    def holds_pairs(self) -> bool:
        return self.shards[0].sides is not None

    @property
    def documents(self) -> int:
        return sum(len(shard.documents) for shard in self.shards)

    def split(self, share: float) -> tuple["Corpus", "Corpus"]:
        """The corpus without about that share of tokens at its end, and that end. Only a lone document is cut."""
        before = min(max(1, round(self.tokens * (1 - share))), self.tokens - 1)
        index = 0
        while before >= (size := self.shards[index].stop - self.shards[index].start):
            index, before = index + 1, before - size
        shard = self.shards[index]
        cut = shard.start + before
        edges = list(shard.document_span(shard.document_at(cut)))
        if index == 0 and edges[0] == shard.start:
            edges.pop(0)
        if index == len(self.shards) - 1 and edges[-1] == shard.stop:
            edges.pop()
        if not edges and (self.holds_pairs or shard.prompts):
            noun = "prompt" if shard.prompts else "pair"
            raise InputError(
                f"a single {noun} cannot be both trained on and held out. Add rows, or set data.holdout=0."
            )
        cut = min(edges, key=lambda edge: abs(edge - cut), default=cut)
        first = [replace(shard, stop=cut)] if cut > shard.start else []
        last = [replace(shard, start=cut)] if cut < shard.stop else []
        return replace(self, shards=self.shards[:index] + first), replace(self, shards=last + self.shards[index + 1 :])
