"""Rows for the tokens that `model.vocab` adds to an imported embedding or head."""

from collections.abc import Callable

import numpy as np

# Of each column's deviation. A row at the mean gets the mean logit, so the old tokens' odds barely move.
SPREAD = 0.01
_ROWS_AT_ONCE = 4096


class GrownTable:
    """A stored table of `rows` rows, and any number more, which are the same whichever region is read."""

    def __init__(self, read: Callable[[tuple[slice, slice]], np.ndarray], rows: int, seed: int) -> None:
        self._read, self._rows, self._seed = read, rows, seed
        total = squares = np.zeros(())
        for start in range(0, rows, _ROWS_AT_ONCE):
            block = read((slice(start, start + _ROWS_AT_ONCE), slice(None))).astype(np.float64)
            total, squares = total + block.sum(0), squares + np.square(block).sum(0)
        self._mean = total / rows
        self._spread = SPREAD * np.sqrt(np.maximum(squares / rows - self._mean**2, 0))

    def read(self, rows: range, columns: slice) -> np.ndarray:
        old = [self._read((slice(rows.start, rows.stop), columns))] if rows.start < self._rows else []
        new = [self._new_row(row)[None, columns] for row in range(max(rows.start, self._rows), rows.stop)]
        return np.concatenate([np.empty((0, self._mean[columns].size)), *old, *new], dtype=np.float32)

    def _new_row(self, row: int) -> np.ndarray:
        return self._mean + self._spread * np.random.default_rng([self._seed, row]).standard_normal(self._mean.shape)
