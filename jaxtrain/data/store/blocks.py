"""Checksums that vouch for any part of a large file, at the cost of reading only the blocks under that part.

Entry `k` of a checksum file is the CRC-32 of all bytes before block `k`. A CRC can be carried on from any entry, so
one call checks any number of blocks in a row.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32  # The same sums as zlib's, ten times as fast.

from jaxtrain.data.store.shards import MappedArray, kept_open
from jaxtrain.files.writing.replacing import in_own_folder, replacing

# About a short row. It divides a page of memory, so checking a row touches no page that reading it does not.
BLOCK_BYTES = 1024
_READ_BYTES = 4096 * BLOCK_BYTES


def checksums_name(array_name: str) -> str:
    return array_name.partition(".")[0] + ".crc32"


def checksums_size(array_bytes: int) -> int:
    return 4 * (1 + -(-array_bytes // BLOCK_BYTES))


def write_checksums(array: Path) -> int:
    """Writes the array's checksum file, and returns that file's own CRC-32."""
    target = array.with_name(checksums_name(array.name))
    running = 0
    with array.open("rb") as source, replacing(target, in_own_folder) as file:
        file.write(bytes(4))
        while part := memoryview(source.read(_READ_BYTES)):
            starts = range(0, len(part), BLOCK_BYTES)
            file.write(np.array([running := crc32(part[at : at + BLOCK_BYTES], running) for at in starts], "<u4").data)
    return checksum_of(target)


def checksum_of(path: Path, count: int | None = None, stored: str = "u1", summed: str = "u1") -> int:
    """The CRC-32 of a file, or of its first `count` values of the type `stored`, each taken as a `summed`."""
    running, size = 0, np.dtype(stored).itemsize
    with path.open("rb") as file:
        for left in range(path.stat().st_size if count is None else count * size, 0, -_READ_BYTES):
            part = file.read(min(left, _READ_BYTES))
            running = crc32(np.frombuffer(part, stored, len(part) // size).astype(summed, copy=False).data, running)
    return running


class Checked:
    """An array that gives no value without checking its blocks. Nothing is remembered: a disk can fail at any time."""

    def __init__(self, array: MappedArray, error: Callable[[str], Exception]) -> None:
        self._array, self._error = array, error
        self._length, self._per_block = len(array), BLOCK_BYTES // (array.step * array.dtype.itemsize)
        sums = array.path.with_name(checksums_name(array.path.name))
        self._sums = MappedArray(sums, "<u4", checksums_size(array.count * array.dtype.itemsize) // 4)

    def __len__(self) -> int:
        return self._length

    @property
    def unchecked(self) -> np.ndarray:
        return kept_open(self)[0]

    def __getitem__(self, key: Any) -> Any:
        values, raw, sums = kept_open(self)
        start, stop, _ = (key if type(key) is slice else slice(key, key + 1 or None)).indices(self._length)
        first, last = start // self._per_block, (stop - 1) // self._per_block + 1
        if crc32(raw[first * BLOCK_BYTES : last * BLOCK_BYTES], sums[first]) != sums[last] and start < stop:
            raise self._error(
                f"{self._array.path}: damaged between bytes {first * BLOCK_BYTES:,} and "
                f"{min(last * BLOCK_BYTES, len(raw)):,}, which do not match {self._sums.path.name}"
            )
        return values[key]

    def open(self) -> tuple[np.ndarray, memoryview, memoryview]:
        """The values, their bytes and the checksums. Memory views are sliced several times as fast as arrays."""
        array = self._array
        values, sums = array.map(), self._sums.map().astype("I", copy=False)
        return values[array.step - 1 :: array.step], values.data.cast("B"), sums.data
