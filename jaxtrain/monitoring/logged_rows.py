"""Reads `metrics.jsonl` a block at a time, with no JAX: a long run's file is hundreds of megabytes."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

LoggedRow = dict[str, Any]
BLOCK_BYTES = 1 << 20
NON_FINITE = "non-finite gradient"
TASK_SCORES = ("accuracy", "accuracy_norm", "exact_match")
# Those of `eval/NAME/` that a report draws, and that a fine-tune also logs for its first weights.
HELD_OUT_FIGURES = ("loss", "reward", *TASK_SCORES)
# What the loop and the built-in parts may put in a row, beside the held-out figures.
RUNS_OWN_KEYS = frozenset(
    {"step", "loss", "grad_norm", "lr", "tokens", "step_time_s", "tokens_per_s", "mfu", "hfu", "data_wait_s"}
    | {"peak_memory_gib", "skipped", "loss_scale", "expert_load", "expert_imbalance", "replies", "sampling_s"}
    | {"noise_scale", "gradient_noise", "gradient_signal", "batch_tokens"}
)


def lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES) + file.readline():
            yield from block.splitlines(keepends=True)


def row_of(line: bytes) -> LoggedRow | None:
    """None if the line is damaged, or a kill or a full disk cut it short."""
    try:
        row = from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def lines_and_rows(path: Path) -> Iterator[tuple[bytes, LoggedRow | None]]:
    return ((line, row_of(line)) for line in lines_of(path))
