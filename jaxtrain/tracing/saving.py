"""Marks the values that a layer may save for its backward pass. Whatever is not saved is computed again."""

from typing import Literal, TypeVar, get_args

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.errors import InputError, suggest

Tree = TypeVar("Tree")
# decision: a discrete choice, which rounding must not flip between the two passes
# costly:   takes a sort or a collective to make; a matmul's result counts as this unmarked
# cheap:    a matmul's input, one element-wise step away from a costly value
# shared:   follows from the positions alone, so it is made once for all layers and never saved
Kind = Literal["decision", "costly", "cheap", "shared"]

SAVED: dict[str, tuple[Kind, ...]] = {
    "none": ("decision", "costly", "cheap"),
    "selective": ("decision", "costly"),
    "full": ("decision",),
}


def keep(values: Tree, kind: Kind) -> Tree:
    if kind not in get_args(Kind):
        raise InputError(f"keep has no kind {kind}. {suggest(str(kind), get_args(Kind))}")
    return jax.tree.map(lambda value: checkpoint_name(value, kind), values)
