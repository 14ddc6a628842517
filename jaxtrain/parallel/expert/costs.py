"""What expert parallelism holds, moves and sends in one layer. `sizes.py` gives the buffers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.kernels.blocks import BLOCK, blocks_for
from jaxtrain.kernels.grouped_matmul import BlockLoop, loop_block_size
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.costing.distinct import looked_up
from jaxtrain.parallel.costing.layouts import FP32, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.expert import sizes
from jaxtrain.parallel.layout import RULES

# Beside the experts' input rows, backward holds the gradients of those rows and of the outputs, one part at a time.
ROW_GRADIENTS = 2
# An exchange holds a send buffer and a receive buffer.
EXCHANGE_BUFFERS = 2


class HopRows(NamedTuple):
    """One level of the exchange, for a micro-batch."""

    peers: Values = 1
    stride: Values = 1
    """In devices."""
    tokens: Values = 0
    """Those that set out from a rank."""
    slots: Values = 0
    """What the buffers hold. 0 with one peer."""
    gathers_all: Values = False
    """Whether every token goes to every peer."""


class ExpertRows(NamedTuple):
    """A row is one token's copy for one of its experts. The defaults are for a layer without experts."""

    choices: int = 0
    """The rows of one token."""
    hops: tuple[HopRows, ...] = ()
    received: Values = 0
    """The tokens that reach a rank's experts, with the unused slots. Without `ep`, these are its own."""
    slots: Values = 0
    """The buffer for a whole `tp` group's rows, padded into blocks of one expert each."""
    multiplied: Values = 0
    """The slots that are in use under even routing."""
    travelling: Values = 0
    """The tokens that a rank gets under even routing."""
    block: Values = 0
    parts: Values = 1
    """2 where the tokens go in halves. The sizes above are of both together."""
    fused: Values = False
    """Whether a grouped matmul kernel multiplies the blocks. Otherwise a loop of plain matmuls does."""


def rows_of(layouts: Layouts, matrices: list[Weight], choices: int, has_kernel: bool, node_ranks: Values) -> ExpertRows:
    """`has_kernel` says whether the GPU has the grouped matmul. `node_ranks` of an `ep` group share a node."""
    tp, ep, count = layouts.choices.tp, layouts.choices.ep, layouts.model.experts
    tokens, experts, spread, even = layouts.tokens / tp, count / ep, ep > 1, layouts.tokens * choices
    parts = np.maximum(layouts.halves, 1 + (layouts.splits_work & spread & (tokens % 2 == 0)))
    by_rank, method = sizes.first_round(tokens / parts, choices, count, ep), layouts.config.parallel.exchange
    has_levels = (node_ranks > 1) & (method == "two_level" or (method == "auto" and choices > 1))
    local, stride = np.where(has_levels, node_ranks, ep), tp * layouts.choices.cp
    by_node, ragged = sizes.first_round(tokens / parts, choices, count, ep / local), method == "ragged"
    across = _hop(ep / local, stride * local, tokens, parts * by_node.block, ragged)
    inside = _hop(local, stride, np.maximum(across.slots, tokens), parts * by_rank.block * across.peers, ragged)

    sides = [size / tp if axis in RULES else size + 0 * tp for it in matrices for axis, size in _sides(it)]
    plain = sizes.takes_plain_matmuls(even / experts, np.min(sides, 0), np.max(sides, 0))
    plain &= layouts.config.train.grouped_matmul != "mosaic_fp8"
    fused = ~plain & (has_kernel and layouts.config.train.precision != "fp32")
    in_loop = loop_block_size(even / parts, experts, np.where(plain, sizes.PLAIN_BLOCKS, BlockLoop.blocks_a_group))
    block, most = np.where(fused, BLOCK, in_loop), np.where(spread, parts * by_rank.rows * tp, even)
    slots, used = (block * it for it in blocks_for(most, even, parts * experts, block))
    received, travelling = np.maximum(inside.slots, tokens), parts * by_rank.even * ep
    return ExpertRows(choices, (across, inside), received, slots, used, travelling, block, parts, fused)


def _hop(peers: Values, stride: Values, tokens: Values, block: Values, ragged: bool) -> HopRows:
    gathers_all = (block >= tokens) & (not ragged)
    return HopRows(peers, stride, tokens, (peers > 1) * peers * np.minimum(block, tokens), gathers_all)


def _sides(matrix: Weight) -> Iterator[tuple[str, int]]:
    return zip(matrix.axes[-2:], matrix.shape[-2:], strict=True)


def busiest_share(layouts: Layouts) -> Values:
    """The rows of the rank that gets the most, over the even share."""
    return looked_up(functools.partial(_busiest, layouts.model.experts, layouts.model.depth), layouts.choices.ep)[0]


@functools.lru_cache(maxsize=256)
def _busiest(experts: int, layers: int, ranks: int) -> tuple[float]:
    return (float(np.mean(sizes.busiest_shares(experts, ranks, layers))) if ranks > 1 else 1,)


def saved_bytes(layouts: Layouts, rows: ExpertRows, bytes_a_row: Values, experts_train: bool) -> Values:
    """What forward saves beyond the rows in use: the unused slots, and the tokens that arrived over `ep`."""
    # Backward needs those tokens only for the gradient of the experts' weights.
    arrived = rows.received * (layouts.choices.ep > 1) * experts_train
    return arrived * layouts.model.hidden * layouts.itemsize + (rows.slots - rows.multiplied) * bytes_a_row


def gradient_bytes(layouts: Layouts, rows: ExpertRows, needs_rows: Values) -> Values:
    """What the experts' backward holds. It `needs_rows`, their input, for weight gradients and for recomputation."""
    token = layouts.model.hidden * layouts.itemsize
    held = rows.slots * token * np.where(needs_rows, 1 + ROW_GRADIENTS / rows.parts, 1 / rows.parts)
    exchanged = EXCHANGE_BUFFERS * (layouts.choices.ep > 1) * rows.received * token
    # A loop of plain matmuls holds all its buffers from the start.
    return np.where(rows.fused, np.maximum(held, exchanged), held + exchanged)


def permuted_bytes(layouts: Layouts, rows: ExpertRows) -> Values:
    """The memory traffic of one dispatch or one combine."""
    sorted_by_peer = sum((hop.peers > 1) * ~hop.gathers_all * (hop.tokens + hop.slots) for hop in rows.hops)
    return (rows.slots + layouts.choices.tp * rows.received + sorted_by_peer) * layouts.model.hidden * layouts.itemsize


def transfers(layouts: Layouts, rows: ExpertRows, when: str, moves: Values, recomputed: Values) -> Iterator[Transfer]:
    """In a pass with `moves` dispatches and combines. Sizes are those of the whole buffers."""
    choices, backward = layouts.choices, (when == "backward") & (moves > 0)
    token, numbers = layouts.model.hidden * layouts.itemsize, rows.choices * FP32
    # Backward all-gathers the tokens over `tp` again, but forward has saved those that arrived over `ep`.
    spared = backward * (1 - recomputed)
    # A token's gates and its experts' numbers travel with it, and the gates' gradients come back.
    labels = (moves > 0) * (1 + backward * recomputed)
    kind, parts = (
        "ragged" if layouts.config.parallel.exchange == "ragged" else "all_to_all",
        rows.parts / layouts.halves,
    )
    for hop in rows.hops:
        for size, count, sorted_kind in (token, moves - spared, kind), (2 * numbers, labels, "all_to_all"):
            for each, applies in (sorted_kind, ~hop.gathers_all), ("all_gather", hop.gathers_all):
                yield Transfer(
                    "ep", when, each, hop.slots * size / parts, applies * count * parts, hop.peers, hop.stride
                )
    for size, count in (token, moves), (numbers, 2 * labels - backward):
        yield Transfer("tp", when, "all_gather", rows.received * choices.tp * size, count, choices.tp, 1)
