"""Sequence parallelism: the all-gathers and reduce-scatters along the sequence over `tp`.

Between blocks each rank holds a piece of the sequence; inside a block, the whole sequence and a share of the heads or
of the MLP's width. In the names, b is batch, s sequence, d hidden and f the split width.
"""

from jax import Array, lax

from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import at

SEQUENCE = 1


def gather_sequence(piece: Array) -> Array:
    """Gathering along the sequence itself would make XLA store it outermost, and transpose whole stacks to suit."""
    return joined(gather_pieces(piece))


def reduce_scatter_sequence(partial: Array) -> Array:
    return reduce_scatter_pieces(by_rank(partial))


def gather_pieces(piece: Array) -> Array:
    """[ranks × batch, one piece, ...]: the order in which a collective delivers rows, which suits a matmul as well.

    Putting them in sequence would take a copy of every activation, if a micro-batch has several rows.
    """
    return collectives.all_gather(piece, TENSOR, 0)


def reduce_scatter_pieces(partial: Array) -> Array:
    return collectives.reduce_scatter(partial, TENSOR, 0)


def joined(pieces: Array) -> Array:
    """From the order of `gather_pieces` to whole sequences. The element-wise kernel that reads them does the moving."""
    if (ranks := collectives.ranks(TENSOR)) == 1:
        return pieces
    return lax.collapse(pieces.reshape(ranks, -1, *pieces.shape[1:]).swapaxes(0, SEQUENCE), SEQUENCE, SEQUENCE + 2)


def by_rank(whole: Array) -> Array:
    """The inverse of `joined`."""
    return whole if collectives.ranks(TENSOR) == 1 else lax.collapse(in_pieces(whole).swapaxes(0, SEQUENCE), 0, 2)


def own_piece(whole_bs: Array) -> Array:
    """This rank's piece of an array that every rank holds whole."""
    return at(in_pieces(whole_bs), collectives.rank(TENSOR), SEQUENCE)


def in_pieces(whole: Array) -> Array:
    return whole.reshape(len(whole), collectives.ranks(TENSOR), -1, *whole.shape[2:])
