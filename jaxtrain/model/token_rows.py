"""The rows of chosen tokens, which train beside the adapters and stand in for those of a frozen table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain.model.weights import Weight
from jaxtrain.settings.number_ranges import Ranges

# What ends the name of a table's [token, hidden] weight of such rows. They are in the order of their ids.
ROWS = ".lora_rows"


def rows_weight(table: Weight, tokens: int) -> Weight:
    """It starts as a copy of the table's own rows."""
    return Weight((tokens, *table.shape[1:]), ("lora_token", *table.axes[1:]), "adapter")


def read_rows(read_table: Callable[[Any], np.ndarray], tokens: Ranges) -> np.ndarray:
    return np.concatenate([read_table((slice(first, last + 1), slice(None))) for first, last in tokens])


def put_rows(block: np.ndarray, block_ids: range, ids: np.ndarray, rows: np.ndarray) -> None:
    """Writes those of the rows that fall into a block of their table."""
    inside = (ids >= block_ids.start) & (ids < block_ids.stop)
    block[ids[inside] - block_ids.start] = rows[inside]
