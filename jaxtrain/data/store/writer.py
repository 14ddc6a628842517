"""Appends to a token store. Stopped at any moment, it goes on from the last manifest."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxtrain.data.raw.records import NO_LOSS, Broken, FilePosition, Remark, Unused
from jaxtrain.data.store.checking import with_block_files
from jaxtrain.data.store.token_store import (
    ARRAYS,
    ENDS,
    LABELS,
    OWN_FILES,
    SKIPPED,
    SKIPPED_ROWS_SHOWN,
    WEIGHTS,
    Contents,
    Manifest,
    write_manifest,
)

_COPY_TOKENS = 1 << 22
# Some remarks quote a row's roles or keys, of which there could be no end.
_MOST_REMARKS = 50


@dataclass(frozen=True)
class Encoded:
    """Some records as the arrays that a store appends."""

    tokens: np.ndarray
    labels: np.ndarray | None
    """Aligned with the tokens; None where each token is its own label."""
    stops: np.ndarray
    """Where each record's tokens stop."""
    closes: np.ndarray
    """Whether each record ends a document."""
    places: list[FilePosition]
    kinds: set[str]
    empty: int
    """Records that held nothing, and are in none of the above."""
    remarks: list[Remark]
    broken: list[Broken]
    weights: np.ndarray | None = None
    """Aligned with the tokens; None where all are 1."""

    def place_of(self, token: int) -> FilePosition:
        return self.places[int(np.searchsorted(self.stops, token, side="right"))]


class StoreWriter:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        write_manifest(folder, manifest)
        sizes = manifest.contents.sizes
        for name in OWN_FILES:
            if sizes.get(name):
                os.truncate(folder / name, sizes[name])
            else:  # Unlinked, not emptied: a run may have the old array mapped.
                (folder / name).unlink(missing_ok=True)

    def append(self, batch: Encoded, file: int, records: int) -> None:
        """Adds a batch that ends after so many records of that input file."""
        old = self.manifest.contents
        ends = old.tokens + batch.stops[batch.closes]
        new = _with_batch(old, batch, ends).model_copy(update={"file": file, "records": records})
        for name in new.lengths.keys() - old.lengths.keys():  # Wider ids, or the first labels or weights.
            self._fill_earlier(old, name)
        self._write(new.tokens_file, batch.tokens)
        self._write(ENDS, ends)
        if new.has_labels:
            self._write(LABELS, batch.tokens if batch.labels is None else batch.labels)
        if new.has_weights:
            weights = np.ones(len(batch.tokens), np.float32) if batch.weights is None else batch.weights
            self._write(WEIGHTS, weights)
            before = old.weights_checksum if old.has_weights else _checksum_of_ones(old.tokens)
            new = new.model_copy(update={"weights_checksum": zlib.crc32(weights.data, before)})
        if batch.broken:
            new = self._list_skipped(new, batch.broken)
        earlier = old if file != old.file else self.manifest.before_this_file
        self.manifest = self.manifest.model_copy(update={"contents": new, "before_this_file": earlier})

    def commit(self, **facts: object) -> None:
        """Makes what has been appended count."""
        self.manifest = self.manifest.model_copy(update=facts)
        for name, size in self.manifest.contents.sizes.items():
            if size:
                with (self.folder / name).open("ab") as file:
                    os.fsync(file.fileno())
        write_manifest(self.folder, self.manifest)

    def finish(self, **facts: object) -> None:
        self.commit()  # Reading a large store back takes minutes, in which it may be stopped.
        checked = with_block_files(self.folder, self.manifest)
        self.manifest = checked.model_copy(update={"complete": True, "before_this_file": Contents(), **facts})
        self.commit()
        for name in ARRAYS.keys() - self.manifest.contents.lengths.keys():
            (self.folder / name).unlink(missing_ok=True)

    def _list_skipped(self, contents: Contents, rows: list[Broken]) -> Contents:
        lines = [" ".join(f"{row.place}: {row.cause}".splitlines()) for row in rows]
        with (self.folder / SKIPPED).open("ab") as file:
            written = file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        changes = {
            "skipped_rows": contents.skipped_rows + len(rows),
            "skipped_bytes": contents.skipped_bytes + written,
            "first_skipped": (contents.first_skipped + lines)[:SKIPPED_ROWS_SHOWN],
        }
        return contents.model_copy(update=changes)

    def _write(self, name: str, values: np.ndarray) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(values.astype(ARRAYS[name], copy=False).data)

    def _fill_earlier(self, contents: Contents, name: str) -> None:
        dtype = np.dtype(ARRAYS[contents.tokens_file])
        for start in range(0, contents.tokens, _COPY_TOKENS):
            count = min(_COPY_TOKENS, contents.tokens - start)
            tokens = np.fromfile(self.folder / contents.tokens_file, dtype, count, offset=start * dtype.itemsize)
            self._write(name, np.ones(count) if name == WEIGHTS else tokens)


def _checksum_of_ones(count: int) -> int:
    running = 0
    for start in range(0, count, _COPY_TOKENS):
        running = zlib.crc32(np.ones(min(_COPY_TOKENS, count - start), np.float32).data, running)
    return running


def _with_batch(old: Contents, batch: Encoded, ends: np.ndarray) -> Contents:
    tokens, labels = batch.tokens, batch.tokens if batch.labels is None else batch.labels
    largest_id, longest = old.largest_id, old.longest
    for values in (tokens, labels):
        if values.max(initial=0) > largest_id[0]:
            largest_id = int(values.max()), str(batch.place_of(int(values.argmax())))
    lengths = np.diff(ends, prepend=old.last_end)
    if "pair" in batch.kinds:
        lengths = lengths.reshape(-1, 2).sum(axis=1).repeat(2)
    if lengths.max(initial=0) > longest[0]:
        longest = int(lengths.max()), str(batch.places[np.flatnonzero(batch.closes)[lengths.argmax()]])
    # Nothing predicts a document's first token.
    is_target = labels != NO_LOSS
    starts = np.append(ends, old.last_end) - old.tokens
    is_target[starts[(starts >= 0) & (starts < len(tokens))]] = False
    remarks, dropped = dict(old.remarks), dict(old.dropped)
    unused = dict.fromkeys(old.unused + [each.text[:80] for each in batch.remarks if isinstance(each, Unused)])
    for remark in (each for each in batch.remarks if not isinstance(each, Unused)):
        is_new_loss = remark.dropped and remark.dropped not in dropped.values()
        if remark.text in remarks or len(remarks) < _MOST_REMARKS or is_new_loss:
            dropped |= {remark.text: remark.dropped} if remark.dropped else {}
            count, first = remarks.get(remark.text) or (0, str(remark.place))
            remarks[remark.text] = count + 1, first
    # Without labels of their own, the tokens' checksum serves twice.
    tokens_sum = zlib.crc32(tokens.data, old.checksums[0])
    is_same = labels is tokens and old.checksums[0] == old.checksums[1]
    labels_sum = tokens_sum if is_same else zlib.crc32(labels.data, old.checksums[1])
    changes = {
        "tokens_file": "tokens.uint32" if largest_id[0] >= 1 << 16 else "tokens.uint16",
        "tokens": old.tokens + len(tokens),
        "documents": old.documents + len(ends),
        "last_end": int(ends[-1]) if len(ends) else old.last_end,
        "has_labels": old.has_labels or batch.labels is not None,
        "has_weights": old.has_weights or batch.weights is not None,
        "targets": old.targets + int(is_target.sum()),
        "empty_rows": old.empty_rows + batch.empty,
        "kinds": sorted(batch.kinds.union(old.kinds)),
        "longest": longest,
        "largest_id": largest_id,
        "checksums": (tokens_sum, labels_sum, zlib.crc32(ends.data, old.checksums[2])),
        "remarks": remarks,
        "dropped": dropped,
        "unused": list(unused)[:_MOST_REMARKS],
    }
    return old.model_copy(update=changes)
