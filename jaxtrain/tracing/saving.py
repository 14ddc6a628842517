"""Marks the values that a layer may save for its backward pass. Whatever is not saved is computed again."""

import contextlib
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.errors import InputError, suggest

Kept = TypeVar("Kept")
# decision: a discrete choice, such as a token's experts, which recomputation must not change by rounding
# costly:   the result of a sort or a collective; a matmul's result counts as costly without a mark
# cheap:    a matmul's input, one element-wise step away from a costly value
# shared:   follows from the positions alone, so it is made once for all layers and never saved
Kind = Literal["decision", "costly", "cheap", "shared"]

# The parts of a layer that can be recomputed as a whole, as names of scopes.
Part = Literal["widening_projection", "routed_experts"]
# The scope of work that XLA folds into the matmul after it, and whose result therefore never exists.
FOLDED = "folded_into_matmul"


class Policy(NamedTuple):
    kinds: tuple[Kind, ...]
    """What is saved."""
    recomputed: tuple[Part, ...] = ()
    """Inside these, only decisions are."""


SAVED = {
    "none": Policy(("decision", "costly", "cheap")),
    "selective": Policy(("decision", "costly")),
    "widening": Policy(("decision", "costly"), ("widening_projection",)),
    "experts": Policy(("decision", "costly"), get_args(Part)),
    "full": Policy(("decision",)),
}


def within(part: Part, applies: bool = True) -> contextlib.AbstractContextManager[Any]:
    return jax.named_scope(part) if applies else contextlib.nullcontext()


def keep(values: Kept, kind: Kind) -> Kept:
    if kind not in get_args(Kind):
        raise InputError(f"keep has no kind {kind}. {suggest(str(kind), get_args(Kind))}")
    return jax.tree.map(lambda value: checkpoint_name(value, kind), values)
