"""What expert parallelism holds, moves and sends in one layer. `sizes.py` gives the buffers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.kernels.blocks import BLOCK, WIDTH_MULTIPLE, blocks_for
from jaxtrain.kernels.grouped_matmul import BlockLoop, loop_block_size
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.costing.distinct import looked_up
from jaxtrain.parallel.costing.layouts import FP32, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.expert import sizes
from jaxtrain.parallel.layout import RULES

# Beside the experts' input rows, backward holds the gradients of those rows and of the outputs, one part at a time.
ROW_GRADIENTS = 2
# A padded all-to-all holds a send buffer and a receive buffer, for the tokens and for their gradients.
PADDED_BUFFERS = 4


class ExpertRows(NamedTuple):
    """A row is one token's copy for one of its experts. The defaults are for a layer without experts."""

    choices: int = 0
    """The rows of one token."""
    sent: Values = 0
    """The tokens that a rank's send buffer holds. None without `ep`."""
    received: Values = 0
    """The tokens that its receive buffer holds. Without `ep`, these are its own."""
    slots: Values = 0
    """The buffer for a whole `tp` group's rows, padded into blocks of one expert each."""
    multiplied: Values = 0
    """The slots that are in use under even routing."""
    travelling: Values = 0
    """The tokens that a rank sends under even routing."""
    block: Values = 0
    parts: Values = 1
    """2 where the tokens go in halves. The sizes above are of both together."""
    fused: Values = False
    """Whether a grouped matmul kernel multiplies the blocks. Otherwise a loop of plain matmuls does."""
    padded: Values = False
    """Whether the all-to-all sends whole buffers. Otherwise it is ragged, and sends only the tokens."""


def rows_of(
    layouts: Layouts, matrices: list[Weight], choices: int, has_kernel: bool, crosses_nodes: Values
) -> ExpertRows:
    """`has_kernel` says whether the GPU has the grouped matmul, and `crosses_nodes` whether `ep` spans nodes."""
    tp, ep = layouts.choices.tp, layouts.choices.ep
    tokens, experts, spread, even = layouts.tokens / tp, layouts.model.experts / ep, ep > 1, layouts.tokens * choices
    buffers, token_bytes = (
        sizes.first_round(tokens, choices, layouts.model.experts, ep),
        layouts.model.hidden * layouts.itemsize,
    )
    travelling = spread * buffers.even * ep
    parts = sizes.parts_of(tokens, travelling * token_bytes, sizes.HALVES_FROM_BYTES)
    plain = even / experts >= sizes.PLAIN_MATMULS_FROM_ROWS
    fused = ~plain & (has_kernel and layouts.config.train.precision != "fp32")
    for weight in matrices:
        for axis, size in zip(weight.axes[-2:], weight.shape[-2:], strict=True):
            fused = fused & (size / (tp if axis in RULES else 1) % WIDTH_MULTIPLE == 0)
    in_loop = loop_block_size(even / parts, experts, np.where(plain, sizes.PLAIN_BLOCKS, BlockLoop.blocks_a_group))
    block = np.where(fused, BLOCK, in_loop)
    slots, used = (
        block * it for it in blocks_for(np.where(spread, buffers.rows * tp, even), even, parts * experts, block)
    )
    padded = crosses_nodes | (spread & (layouts.config.parallel.exchange == "blocks"))
    return ExpertRows(
        choices, spread * buffers.sent, buffers.received, slots, used, travelling, block, parts, fused, padded
    )


def busiest_share(layouts: Layouts) -> Values:
    """The rows of the rank that gets the most, over the even share."""
    return looked_up(functools.partial(_busiest, layouts.model.experts, layouts.model.layers), layouts.choices.ep)[0]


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
    exchanged = PADDED_BUFFERS * rows.padded * rows.received * token / rows.parts
    # A loop of plain matmuls holds all its buffers from the start.
    return np.where(rows.fused, np.maximum(held, exchanged), held + exchanged)


def permuted_bytes(layouts: Layouts, rows: ExpertRows) -> Values:
    """The memory traffic of one dispatch or one combine."""
    buffers = layouts.choices.tp + PADDED_BUFFERS * rows.padded
    return (rows.slots + buffers * rows.received + 2 * rows.sent) * layouts.model.hidden * layouts.itemsize


def transfers(layouts: Layouts, rows: ExpertRows, when: str, moves: Values, recomputed: Values) -> Iterator[Transfer]:
    """In a pass with `moves` dispatches and combines. Sizes are those of the padded all-to-all."""
    choices, backward = layouts.choices, (when == "backward") & (moves > 0)
    token, numbers = layouts.model.hidden * layouts.itemsize, rows.choices * FP32
    # Backward all-gathers the tokens over `tp` again, but forward has saved those that arrived over `ep`.
    spared = backward * (1 - recomputed)
    # A token's gates and its experts' numbers travel with it, and the gates' gradients come back.
    labels = (moves > 0) * (1 + backward * recomputed)
    for size, count in (token, moves - spared), (2 * numbers, labels):
        ranks = choices.ep, choices.tp * choices.cp
        # One half travels while the other is multiplied. The first dispatch and the last combine stay exposed.
        yield Transfer("ep", when, "exchange", rows.received * size, count, *ranks, overlaps=(rows.parts - 1) / 2)
    for size, count in (token, moves), (numbers, 2 * labels - backward):
        yield Transfer("tp", when, "all_gather", rows.received * choices.tp * size, count, choices.tp, 1)
