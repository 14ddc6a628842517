"""Opens other trainers' token files in place: Megatron's `.bin`/`.idx` and datatrove's (nanotron's) `.ds`."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.raw.data_file import sibling
from jaxtrain.data.raw.files import content_digest
from jaxtrain.data.raw.records import NO_LOSS
from jaxtrain.data.store.shards import Corpus, LazyArray, MappedArray, OrderedEnds, Shard
from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import read_text

# The magic string, version, type code, number of sequences and number of document marks. After them come each
# sequence's length (int32), each one's offset in bytes (int64), and each document's first sequence (int64).
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_AGAIN = "Copy both files again, or tokenise again."


class _MegatronEnds:
    """A document is one or more sequences, and ends where its last one does."""

    def __init__(self, lengths: MappedArray, offsets: LazyArray, marks: LazyArray | None, token_bytes: int) -> None:
        self._lengths, self._offsets, self._marks, self._token_bytes = lengths, offsets, marks, token_bytes

    def __len__(self) -> int:
        return len(self._lengths if self._marks is None else self._marks)

    def __getitem__(self, key: Any) -> Any:
        sequences = len(self._lengths)
        if not isinstance(key, slice):  # One probe of a search, whose answer is read again as a slice.
            last = key if self._marks is None else min(int(self._marks[key]), sequences) - 1
            return int(self._offsets[last]) // self._token_bytes + int(self._lengths[last]) if last >= 0 else 0
        stops = np.arange(*key.indices(sequences)) + 1 if self._marks is None else self._marks[key]
        if stops.min() >= 0 and stops.max() <= sequences:
            last = stops - 1
            ends = (self._offsets[last] + self._lengths[last].astype(np.int64) * self._token_bytes) * (stops > 0)
            # The index says twice where a sequence ends: the next one begins there.
            if ((ends == self._offsets[stops % sequences]) | (stops == sequences)).all():
                return ends // self._token_bytes
        raise InputError(f"{self._lengths.path}: damaged, since its lengths, offsets and documents disagree. {_AGAIN}")


class _MaskedLabels:
    def __init__(self, tokens: LazyArray, has_loss: LazyArray) -> None:
        self._tokens, self._has_loss = tokens, has_loss

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, key: Any) -> Any:
        return np.where(self._has_loss[key], self._tokens[key].astype(np.int64), NO_LOSS)


def open_megatron(path: Path, digest_bytes: int) -> Corpus:
    index = sibling(path, path.stem + ".idx")
    if index is None:
        raise InputError(f"{path}: no {path.stem}.idx beside it. Megatron data needs both files.")
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size)
    if len(header) < _MEGATRON_HEADER.size or not header.startswith(_MEGATRON_MAGIC):
        raise InputError(f"{index}: not a Megatron index. It must be written by Megatron's preprocess_data.py.")
    _, version, code, sequences, mark_count = _MEGATRON_HEADER.unpack(header)
    if version != 1 or code not in _MEGATRON_TYPES:
        raise InputError(f"{index}: version {version} with type code {code}. Only version 1 with integers is read.")
    start = _MEGATRON_HEADER.size
    if index.stat().st_size < start + 12 * sequences + 8 * mark_count:
        raise InputError(f"{index}: too short for the {sequences:,} sequences that it lists. {_AGAIN}")
    lengths = MappedArray(index, "<i4", sequences, start)
    offsets = MappedArray(index, "<i8", sequences, start + 4 * sequences)
    marks = MappedArray(index, "<i8", max(0, mark_count - 1), start + 12 * sequences + 8)  # Past the leading 0.
    token_bytes = np.dtype(_MEGATRON_TYPES[code]).itemsize
    size = int(offsets[-1]) + token_bytes * int(lengths[-1]) if sequences else 0
    if size != path.stat().st_size:
        raise InputError(f"{path}: {path.stat().st_size:,} bytes where {index.name} describes {size:,}. {_AGAIN}")
    if not sequences:
        return Corpus([], "".join(content_digest(file, digest_bytes) for file in (path, index)))
    if size % token_bytes or (len(marks) and marks[-1] != sequences):
        raise InputError(f"{index}: its documents do not cover its sequences in order. {_AGAIN}")
    ends = _MegatronEnds(lengths, offsets, marks if len(marks) else None, token_bytes)
    tokens = MappedArray(path, _MEGATRON_TYPES[code], size // token_bytes)
    return _corpus(Shard(str(path), tokens, ends, 0, len(tokens)), [path, index], digest_bytes, [])


def open_datatrove(path: Path, digest_bytes: int) -> Corpus:
    index, metadata, loss = (sibling(path, f"{path.name}.{suffix}") for suffix in ("index", "metadata", "loss"))
    size = path.stat().st_size
    if not size and not (index and index.stat().st_size):
        return Corpus([], "")
    notes, widths = [], set()
    ends: LazyArray | None = None
    if index:
        ends = MappedArray(index, "<i8", index.stat().st_size // 8)
        widths.add(size / ends[-1] if len(ends) and ends[-1] else 0)
    if metadata:  # "tokenizer|bytes per token", then the number of tokens. Older files give no width.
        first, count, *_ = [*read_text(metadata, "datatrove's metadata", 1 << 20).splitlines(), "", ""]
        name, *rest = first.strip().split("|")
        notes.append(f"tokenised by datatrove with {name[:100]}")
        widths |= {int(rest[-1])} if rest and rest[-1].isdecimal() else set()
        widths |= {size / int(count)} if not index and count.strip().isdecimal() and int(count) else set()
    if not widths:
        raise InputError(f"{path}: no {path.name}.index or .metadata beside it to give the size of a token. Copy them.")
    if widths not in ({2}, {4}) or size % int(width := widths.pop()):
        raise InputError(f"{path}: its {size:,} bytes are not what its .index or .metadata describes. {_AGAIN}")
    tokens = MappedArray(path, f"<u{int(width)}", size // int(width))
    if ends is None:
        ends = np.array([len(tokens)])
        notes.append("a .ds file with no .index counts as one document")
    if loss and loss.stat().st_size != len(tokens):
        raise InputError(f"{loss}: {loss.stat().st_size:,} bytes for {len(tokens):,} tokens. {_AGAIN}")
    labels = _MaskedLabels(tokens, MappedArray(loss, "u1", len(tokens))) if loss else None
    shard = Shard(str(path), tokens, ends, 0, len(tokens), labels)
    return _corpus(shard, [file for file in (path, index, loss) if file], digest_bytes, notes)


def _corpus(shard: Shard, files: list[Path], digest_bytes: int, notes: list[str]) -> Corpus:
    """Checks the index's two ends, and the rest as it is read: a whole index would make a large corpus slow to open."""
    ends = OrderedEnds(shard.ends, shard.stop, f"{files[:2][-1]}: its documents' ends are out of order. {_AGAIN}")
    sampled = max(1024, digest_bytes // 1024)
    ends[:sampled], ends[-sampled:]
    return Corpus(
        [replace(shard, ends=ends)] if shard.stop else [],
        "".join(content_digest(file, digest_bytes) for file in files),
        notes,
    )
