"""Marks the values that a layer may save for its backward pass. Whatever is not saved is computed again."""

from typing import Literal, TypeVar, get_args

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.errors import InputError, suggest

Kept = TypeVar("Kept")
# decision: a discrete choice, such as a token's experts, which recomputation must not change by rounding
# costly:   the result of a sort or a collective; a matmul's result counts as costly without a mark
# cheap:    a matmul's input, one element-wise step away from a costly value
# shared:   follows from the positions alone, so it is made once for all layers and never saved
Kind = Literal["decision", "costly", "cheap", "shared"]

SAVED: dict[str, tuple[Kind, ...]] = {
    "none": ("decision", "costly", "cheap"),
    "selective": ("decision", "costly"),
    "full": ("decision",),
}


def keep(values: Kept, kind: Kind) -> Kept:
    if kind not in get_args(Kind):
        raise InputError(f"keep has no kind {kind}. {suggest(str(kind), get_args(Kind))}")
    return jax.tree.map(lambda value: checkpoint_name(value, kind), values)
