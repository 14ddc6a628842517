"""The fields with which other trainers mark a row as bad, or weight it. "Do not train on this" is obeyed."""

import contextlib
import json
from typing import Any

from jaxtrain.data.raw.records import RawRow, RowError, shown

# Each has one value for the row, or one for each token.
WEIGHTS = ("loss_weight", "token_weights", "sample_weight", "loss_scale", "advantages", "advantage")
# Beside plain text, these names are as likely to describe what the text is about.
EXAMPLE_WEIGHTS = ("weight", "weights")
LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask", "label_mask"),
    *("action_mask", "response_mask", "tool_mask", "env_mask"),
)
# KTO's mark of a reply to learn from, or to unlearn.
VERDICTS = ("label", "kto_tag", "labels")


def check_verdict(row: RawRow, name: str) -> None:
    value = numbers_in(row[name])
    # A list of numbers under `labels` holds classes, but one of booleans judges the steps of an answer.
    if any(each is False for each in value) if isinstance(value, list) else value is not None and value <= 0:
        raise RowError(
            f"{name} is {shown(row[name]).lower()}, which marks a reply that the model should not learn. "
            "Remove the row, or rename the field if it means something else."
        )


def is_weighted_out(row: RawRow, name: str, has_ids: bool) -> bool:
    """Raises for any weight but 0 and 1. Weights for each id become a mask: see `id_rows`."""
    value = numbers_in(row[name])
    weights = set(value if isinstance(value, list) else [] if value is None else [value])
    if weights - {0, 1}:
        raise RowError(
            f"{name} is {shown(row[name])}, but a row can only be trained on (1) or not (0). "
            "Remove the field to train on every row alike."
        )
    if isinstance(value, list) and has_ids:
        return False
    if weights == {0, 1}:
        raise RowError(f"{name} marks single tokens, but the row has no input_ids. Add them, or remove the field.")
    return weights == {0}


def numbers_in(value: Any) -> Any:
    """A number, a boolean or a list of them, also where a table has spelled it. None for anything else."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if value.lstrip().startswith("[") else value.lower().replace(",", "."))
    is_numeric = all(isinstance(each, int | float) for each in (value if isinstance(value, list) else [value]))
    return value if is_numeric else None
