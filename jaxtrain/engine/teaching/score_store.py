"""A teacher's likeliest tokens for rows, on disk. A row is found by its content, so any later run can use it.

A folder holds the scores of one teacher at one k and precision, in blocks that are only ever added. Each is a
safetensors file, named by a digest of its index:

keys        [rows, 16]      a digest of each row
starts      [rows + 1]      where each row's labelled tokens start below
checksums   [rows]          the CRC-32 of each row's ids and log-probabilities
ids         [tokens, k]     likeliest first
log_probs   [tokens, k]     the bits of the run's precision
"""

import errno
import functools
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxtrain.files.writing.replacing import in_own_folder, write_file
from jaxtrain.objectives.objective import BATCH_KEYS

VERSION = 1
# So much is checked on opening. Every row is checked again as it is read.
CHECKED_ON_OPENING = 1 << 30
_INDEX = "keys", "starts", "checksums"

Rows = Mapping[str, np.ndarray]


class Scored(NamedTuple):
    """Of one row's labelled tokens."""

    key: bytes
    ids: np.ndarray
    log_probs: np.ndarray


def keys_of(rows: Rows) -> list[bytes]:
    """Padding at the end is left out, so that a longer `data.seq_len` finds the same rows."""
    columns = np.stack([rows[name] for name in BATCH_KEYS], 2).astype("<i4")
    return [
        hashlib.blake2b(row[used > 0].data, digest_size=16).digest()
        for row, used in zip(columns, rows["segments"], strict=True)
    ]


class ScoreStore:
    def __init__(self, folder: Path, top_k: int, vocab: int, dtype: Any) -> None:
        self.folder, self._top_k, self._dtype = folder, top_k, np.dtype(dtype)
        self._id_type, self._bits = np.dtype("<u2" if vocab <= 1 << 16 else "<u4"), f"<u{self._dtype.itemsize}"
        self._places: dict[bytes, tuple[str, int, int, int]] = {}
        self._open = functools.lru_cache(64)(lambda name: safetensors.safe_open(folder / name, "numpy"))

    @property
    def bytes_a_token(self) -> int:
        return self._top_k * (self._id_type.itemsize + self._dtype.itemsize)

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def whole_blocks(self) -> tuple[list[str], list[str]]:
        """And the damaged ones, which it deletes."""
        whole, damaged, budget = list[str](), list[str](), CHECKED_ON_OPENING
        for path in sorted(self.folder.glob("*.safetensors")):
            budget -= path.stat().st_size
            (whole if self._is_whole(path.name, budget >= 0) else damaged).append(path.name)
        for name in damaged:
            (self.folder / name).unlink(missing_ok=True)
        self._open.cache_clear()
        return whole, damaged

    def take_in(self, blocks: Iterable[str]) -> None:
        for name in blocks:
            self._places |= self._index_of(name)

    def write(self, rows: Sequence[Scored]) -> str:
        """The new block's name."""
        parts = [(it.ids.astype(self._id_type), it.log_probs.astype(self._dtype).view(self._bits)) for it in rows]
        block = {
            "keys": np.frombuffer(b"".join(it.key for it in rows), np.uint8).reshape(-1, 16),
            "starts": np.cumsum([0, *(len(it.ids) for it in rows)]),
            "checksums": np.array([_checksum(*part) for part in parts], np.uint32),
        }
        name = _name_of(block)
        block["ids"], block["log_probs"] = map(np.concatenate, zip(*parts, strict=True))
        write_file(self.folder / name, safetensors.numpy.save(block), in_own_folder)
        return name

    def read(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """[rows, tokens, k] each, with 0 where there is no label."""
        shape = *rows["targets"].shape, self._top_k
        ids, log_probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for row, (key, is_labelled) in enumerate(zip(keys_of(rows), rows["targets"] >= 0, strict=True)):
            if is_labelled.any():
                if not (found := self._checked(*self._places[key])):
                    (path := self.folder / self._places[key][0]).unlink(missing_ok=True)
                    raise OSError(errno.EIO, f"{path} is damaged or gone. The same command scores its rows again.")
                ids[row, is_labelled], log_probs[row, is_labelled] = found[0], found[1].view(self._dtype)
        return ids, log_probs

    def _index_of(self, name: str) -> dict[bytes, tuple[str, int, int, int]]:
        keys, starts, checksums = map(self._open(name).get_tensor, _INDEX)
        spans = zip(keys, starts[:-1].tolist(), starts[1:].tolist(), checksums.tolist(), strict=True)
        return {key.tobytes(): (name, *rest) for key, *rest in spans}  # type: ignore[misc]

    def _is_whole(self, name: str, in_full: bool) -> bool:
        try:
            if _name_of({it: self._open(name).get_tensor(it) for it in _INDEX}) != name:
                return False
        except (OSError, safetensors.SafetensorError):
            return False
        return not in_full or all(self._checked(*place) for place in self._index_of(name).values())

    def _checked(self, name: str, start: int, stop: int, checksum: int) -> list[np.ndarray] | None:
        try:
            found = [self._open(name).get_slice(it)[start:stop] for it in ("ids", "log_probs")]
        except (OSError, safetensors.SafetensorError):
            return None
        return found if _checksum(*found) == checksum else None


def _checksum(ids: np.ndarray, bits: np.ndarray) -> int:
    return zlib.crc32(bits.tobytes(), zlib.crc32(ids.tobytes()))


def _name_of(index: Mapping[str, np.ndarray]) -> str:
    return hashlib.blake2b(b"".join(index[it].tobytes() for it in _INDEX), digest_size=12).hexdigest() + ".safetensors"
