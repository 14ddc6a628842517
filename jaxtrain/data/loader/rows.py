"""Cuts shards into rows, and lays rows out as a batch."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.data.raw.records import NO_LOSS, RawRow
from jaxtrain.data.store.shards import Corpus, Shard
from jaxtrain.data.store.trimming import trim
from jaxtrain.errors import InputError
from jaxtrain.objectives.objective import TOKEN_WEIGHTS
from jaxtrain.settings.data import DataConfig
from jaxtrain.text import counted

RowArrays = dict[str, np.ndarray]
# A run keeps the version of the rows that it began with. Version 2 leaves out pairs whose sides are equal, and labels
# every reply's end with the token that ends a final one.
ROWS_VERSION = 2
_NO_ENDS = np.empty(0, np.int64)


class TokenRow(NamedTuple):
    """Up to `seq_len + 1` tokens: the last input needs a target too."""

    tokens: np.ndarray
    labels: np.ndarray
    ends: np.ndarray
    """The indices, within the tokens, at which a new document starts."""
    inputs: int
    origin: str
    number: int = -1
    """Its index among the rows of all sources."""
    weights: np.ndarray | None = None
    fields: RawRow | None = None
    """Of a prompt's row."""


class _Cuts(NamedTuple):
    count_: int
    span: Callable[[int], tuple[int, int]]


class CorpusRows:
    """The rows of a corpus. Every token but a document's first is the target of exactly one position."""

    def __init__(
        self,
        corpus: Corpus,
        config: DataConfig,
        keep_documents_whole: bool = False,
        first_number: int = 0,
        version: int = ROWS_VERSION,
    ) -> None:
        self._drops_equal = corpus.holds_pairs and version >= 2
        self._seq_len, self._first_number, self._pairs = config.seq_len, first_number, corpus.holds_pairs
        self._policy = config.long_documents or ("split" if config.packing and not self._pairs else "error")
        self._split = self._dropped = self._truncated = self._empty = self._equal = 0
        self._longest = max((shard.longest for shard in corpus.shards if shard.longest), default=None)
        self._holds_examples = any(shard.holds_examples for shard in corpus.shards)
        self._shards = [fitted for shard in corpus.shards if (fitted := self._fitted(shard))]
        if self._equal and not self._shards and corpus.shards[0].longest_document()[0] <= self._seq_len + 1:
            raise InputError("chosen and rejected have the same tokens in every pair, so there is nothing to learn.")
        if not self._shards:
            raise too_long(
                *max(shard.longest_document() for shard in corpus.shards),
                self._seq_len,
                self._pairs,
                "Nothing is left to train on",
            )
        self._cuts = [self._cut(shard, config, keep_documents_whole or shard.holds_examples) for shard in self._shards]
        self._firsts = [0, *itertools.accumulate(cuts.count_ for cuts in self._cuts)]

    @property
    def notes(self) -> list[str]:
        split = "split over several rows"
        if self._holds_examples:
            split += (
                ", so an answer may be trained without its prompt; data.long_documents=drop or truncate avoids that"
            )
        dropped = "dropped" if self._policy == "drop" else "dropped, since no loss would be left after truncating"
        noun, cause = "pair" if self._pairs else "document", f"too long for data.seq_len={self._seq_len}"
        fates = (self._split, split), (self._truncated, "truncated"), (self._dropped, dropped)
        notes = [f"{counted(count, noun)} {cause}, {fate}" for count, fate in fates if count]
        if notes and self._longest:
            notes.append(f"the longest has {self._longest[0]:,} tokens: {self._longest[1]}")
        notes += [f"{counted(self._equal, 'pair')} left out, whose two sides have equal tokens"] * bool(self._equal)
        return notes + [f"{counted(self._empty, 'empty document')} left out"] * bool(self._empty)

    @property
    def left_out(self) -> str | None:
        """What makes these rows differ from those of the whole corpus, if anything does."""
        counts = {"dropped": self._dropped, "truncated": self._truncated, "empty": self._empty, "equal": self._equal}
        return ", ".join(f"{count:,} {fate}" for fate, count in counts.items() if count) or None

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> TokenRow:
        which, start, stop = self._span(index)
        shard = self._shards[which]
        inputs = min(stop - start, self._seq_len)
        stop = min(start + inputs + 1, shard.stop)
        tokens = shard.tokens[start:stop]
        labels = tokens if shard.labels is None else shard.labels[start:stop]
        weights = None if shard.weights is None else shard.weights[start:stop]
        ends = shard.ends_between(start, stop - 1) - start
        return TokenRow(tokens, labels, ends, inputs, shard.name, self._first_number + index, weights)

    def row_for(self, other: "CorpusRows", row: int) -> int:
        """The row that holds the token with which that row of `other`, cut from the same corpus, begins."""
        if any(rows._dropped or rows._truncated or rows._equal for rows in (self, other)):
            # The two hold different tokens, so only the share of rows carries over.
            return row * len(self) // len(other)
        return bisect.bisect_right(range(len(self)), other._span(row)[:2], key=lambda each: self._span(each)[:2]) - 1

    def _span(self, index: int) -> tuple[int, int, int]:
        """A row's shard, its first token, and the token before which it ends at the latest."""
        which = bisect.bisect_right(self._firsts, index) - 1
        return which, *self._cuts[which].span(index - self._firsts[which])

    def _fitted(self, shard: Shard) -> Shard | None:
        limit = self._seq_len + 1
        if self._policy == "split" and not self._pairs:
            return shard
        if (longest := shard.longest_document())[0] <= limit and not self._drops_equal:
            return shard
        if longest[0] > limit and self._policy in ("split", "error"):
            raise too_long(*longest, self._seq_len, self._pairs)
        trimmed = trim(shard, limit, self._policy == "truncate", self._drops_equal)
        self._dropped += trimmed.dropped
        self._truncated += trimmed.truncated
        self._equal += trimmed.equal
        return trimmed.shard

    def _cut(self, shard: Shard, config: DataConfig, whole: bool) -> _Cuts:
        length = self._seq_len
        if config.packing and not whole:
            count = -(-(shard.stop - shard.start - 1) // length)
            return _Cuts(count, lambda row: (shard.start + row * length, shard.stop))
        if not config.packing and shard.longest_document()[0] <= length + 1 and not self._count_empty(shard):
            return _Cuts(len(shard.documents), lambda row: shard.document_span(shard.documents[row]))
        blocks = [np.array([shard.start])]
        for ends in shard.scan_ends():
            self._split += int((np.diff(ends) > length + 1).sum())
            blocks.append(_whole_document_cuts(ends, length, config.packing))
        cuts = np.concatenate(blocks)
        return _Cuts(len(cuts) - 1, lambda row: (int(cuts[row]), int(cuts[row + 1])))

    def _count_empty(self, shard: Shard) -> int:
        """Only other trainers' files can hold an empty document."""
        count = 0 if shard.longest else sum(int((np.diff(ends) == 0).sum()) for ends in shard.scan_ends())
        self._empty += count
        return count


def too_long(length: int, origin: str, seq_len: int, is_pair: bool, outcome: str = "") -> InputError:
    others = (
        "." if outcome else f", or data.long_documents={'drop or truncate' if is_pair else 'split, drop or truncate'}."
    )
    return InputError(
        f"{origin}: a {'pair' if is_pair else 'document'} of {length:,} tokens does not fit in a row of "
        f"data.seq_len={seq_len}. {outcome and outcome + '. '}data.seq_len={-(-length // 64) * 64} would work{others}"
    )


def _whole_document_cuts(ends: np.ndarray, seq_len: int, packing: bool) -> np.ndarray:
    """Where rows stop, if each takes the next documents that fit, and only one too long for any row is split."""
    cuts, edges, start, document = [], ends.tolist(), int(ends[0]), 0
    while start < edges[-1]:
        # A document's last token is no input, so a row has room for one more than its length.
        fitting = bisect.bisect_right(edges, start + seq_len + 1, document) - 1
        document = fitting if packing else min(fitting, bisect.bisect_right(edges, start, document))
        start = edges[document] if edges[document] > start else start + seq_len
        cuts.append(start)
    return np.array(cuts, np.int64)


class SyntheticRows:
    """Full rows of one document, of uniformly random ids."""

    notes: tuple[str, ...] = ()
    left_out = None

    def __init__(self, count: int, seq_len: int, vocab: int, key: tuple[int, ...]) -> None:
        self._count, self._seq_len, self._vocab, self._key = count, seq_len, vocab, key

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> TokenRow:
        # NumPy keeps the raw stream the same from release to release, which it does not promise of `integers`.
        tokens = np.random.PCG64([*self._key, index]).random_raw(self._seq_len + 1) % self._vocab
        return TokenRow(tokens, tokens, _NO_ENDS, self._seq_len, "synthetic")


def collate(rows: Sequence[TokenRow], count: int, seq_len: int, vocab: int, numbered: bool = False) -> RowArrays:
    """A batch of `count` rows; those beyond the given ones are all padding."""
    tokens = np.zeros((count, seq_len + 1), np.int64)
    labels = np.full((count, seq_len + 1), NO_LOSS, np.int64)
    starts = np.zeros((count, seq_len + 1), bool)
    lengths = np.zeros((count, 1), np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)] = row.tokens
        labels[index, : len(row.labels)] = row.labels
        starts[index, row.ends] = True
        lengths[index] = row.inputs
    if rows and (tokens.min() < 0 or max(tokens.max(), labels.max()) >= vocab):
        for row in rows:
            check_ids(np.append(row.tokens, row.labels.max(initial=0)), vocab, row.origin)
    starts[:, 0] = True
    column = np.arange(seq_len, dtype=np.int32)
    not_padding = column < lengths
    numbers = np.array([row.number for row in rows] + [-1] * (count - len(rows)), np.int64)
    return (
        ({"row_ids": numbers} if numbered else {})
        | _rare_columns(rows, count, seq_len)
        | {
            "inputs": tokens[:, :-1].astype(np.int32) * not_padding,
            "targets": np.where(starts[:, 1:], np.int32(NO_LOSS), labels[:, 1:].astype(np.int32)),
            "positions": (column - np.maximum.accumulate(starts[:, :-1] * column, axis=1)) * not_padding,
            "segments": np.cumsum(starts[:, :-1], axis=1, dtype=np.int32) * not_padding,
        }
    )


def _rare_columns(rows: Sequence[TokenRow], count: int, seq_len: int) -> RowArrays:
    columns: RowArrays = {}
    if weighted := [(index, row.weights) for index, row in enumerate(rows) if row.weights is not None]:
        columns[TOKEN_WEIGHTS] = np.ones((count, seq_len), np.float32)
        for index, weights in weighted:
            columns[TOKEN_WEIGHTS][index, : len(weights) - 1] = weights[1:]
    if rows and rows[0].fields is not None:
        columns["fields"] = np.array([row.fields for row in rows] + [None] * (count - len(rows)), object)
    return columns


def check_ids(ids: np.ndarray, vocab: int, origin: str) -> None:
    if ids.min(initial=0) < 0:
        raise InputError(f"{origin}: holds the id {ids.min()}, outside any vocabulary. Tokenise the data again.")
    if (largest := int(ids.max(initial=0))) >= vocab:
        raise InputError(
            f"{origin}: the id {largest} is outside the vocabulary of model.vocab={vocab}. "
            f"model.vocab={largest + 1} or more would work, or data tokenised for this model."
        )
