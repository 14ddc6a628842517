"""The fields that mark a row as bad, or weight it. "Do not train on this" is obeyed."""

import contextlib
import json
from typing import Any

import numpy as np

from jaxtrain.data.raw.records import RawRow, RowError, shown

ROW_WEIGHT, TOKEN_WEIGHTS = OWN_WEIGHTS = "loss_weight", "token_weights"
LARGEST_WEIGHT = 1e6
# Other trainers give these different meanings. Each has one value for the row, or one for each token.
WEIGHTS = ("sample_weight", "loss_scale", "advantages", "advantage")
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
            "Remove the row, or rename the field if it means something else. train.objective=apo_unpaired unlearns it."
        )


def sign_of_verdict(row: RawRow) -> int:
    """1 for a reply to learn, and -1 for one to unlearn."""
    name = next((name for name in VERDICTS[:2] if row.get(name) is not None), VERDICTS[0])
    if (value := numbers_in(row.get(name))) not in (0, 1):
        raise RowError(f"{name} is {shown(row.get(name))}, and an unpaired row needs true or false there.")
    return 1 if value else -1


def weight_of_row(row: RawRow) -> float:
    return 1 if row.get(ROW_WEIGHT) in (None, "") else float(weights_in(row, ROW_WEIGHT, 0))


def weights_in(row: RawRow, name: str, dimensions: int) -> np.ndarray:
    value = numbers_in(row[name])
    each = value if isinstance(value, list) else [value]
    if value is None or np.ndim(value) != dimensions or not all(abs(it) <= LARGEST_WEIGHT for it in each):
        what = "a list of numbers" if dimensions else "a number"
        raise RowError(f"{name} is {shown(row[name])}. It must be {what} within ±{LARGEST_WEIGHT:,.0f}.")
    return np.array(value, np.float32)


def is_weighted_out(row: RawRow, name: str, has_ids: bool) -> bool:
    """Raises for any weight but 0 and 1. Weights for each id become a mask: see `id_rows`."""
    value = numbers_in(row[name])
    weights = set(value if isinstance(value, list) else [] if value is None else [value])
    if weights - {0, 1}:
        raise RowError(
            f"{name} is {shown(row[name])}, and under that name it can only be 1 or 0. To multiply the loss by it, "
            f"rename it to {TOKEN_WEIGHTS if isinstance(value, list) else ROW_WEIGHT}; or remove it."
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
