"""Ulysses's all-to-alls: a rank trades its pieces of a row, with all heads, for the whole row with some of them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import CP, zigzag_pieces
from jaxtrain.tracing.loops import at
from jaxtrain.tracing.saving import keep

SEQUENCE, HEADS = 1, 2


def to_whole_rows(x_bsh: Array) -> Array:
    return _in_order(collectives.all_to_all(x_bsh, CP, split=HEADS, join=SEQUENCE))


def gather_rows(x_bs: Array) -> Array:
    """For what has no heads."""
    return _in_order(collectives.all_gather(x_bs, CP, SEQUENCE))


def to_pieces(x_bsh: Array) -> Array:
    """The inverse of `to_whole_rows`."""
    return keep(collectives.all_to_all(_reordered(x_bsh, piece_order()), CP, split=SEQUENCE, join=HEADS), "costly")


def own_heads(weight_h: Array) -> Array:
    return at(weight_h.reshape(collectives.ranks(CP), -1, *weight_h.shape[1:]), collectives.rank(CP))


def piece_order() -> np.ndarray:
    """The numbers of a row's pieces, rank by rank."""
    return np.ravel(zigzag_pieces(collectives.ranks(CP)))


def _in_order(x: Array) -> Array:
    return keep(_reordered(x, np.argsort(piece_order())), "costly")


def _reordered(x: Array, order: np.ndarray) -> Array:
    pieces = jnp.split(x, len(order), SEQUENCE)
    return jnp.concatenate([pieces[index] for index in order], SEQUENCE)
