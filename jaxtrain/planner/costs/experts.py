"""The rows, traffic and saved values of the experts' exchange, as `parallel.expert` runs it."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.model.blueprint import Group
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.expert.sizes import (
    HALVES_FROM_BYTES,
    KERNEL_BLOCK,
    PLAIN_BLOCKS,
    PLAIN_MATMULS_FROM_ROWS,
    WIDTH_MULTIPLE,
    busiest_shares,
    first_round,
    updates_a_peer,
)
from jaxtrain.parallel.layout import RULES
from jaxtrain.planner.costs.distinct import looked_up
from jaxtrain.planner.costs.shards import FP32
from jaxtrain.planner.costs.transfer import Transfer
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.collectives import collective_seconds, ragged_seconds
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import Values

if TYPE_CHECKING:
    from jaxtrain.planner.costs.groups import Layers
    from jaxtrain.planner.costs.layouts import Layouts


class Rows(NamedTuple):
    choices: int
    """Of one token."""
    sent: Values
    received: Values
    """One rank's buffers for tokens that travel over `ep`. With no `ep`, nothing is sent and a rank has its own."""
    slots: Values
    """The buffer for a whole `tp` group's rows, padded into blocks of one expert each."""
    multiplied: Values
    """Those of its rows that even routing uses."""
    travelling: Values
    """The tokens that a rank sends under even routing."""
    block: Values
    parts: Values
    """2 where the tokens go in halves. The sizes above are of both together."""
    fused: Values
    """Whether one kernel multiplies all blocks, and not a loop."""


def rows_of(layouts: "Layouts", group: Group, choices_per_token: float) -> Rows:
    if not choices_per_token:
        return Rows(0, 0, 0, 0, 0, 0, 0, 1, False)
    tp, ep, choices = layouts.choices.tp, layouts.choices.ep, round(choices_per_token)
    tokens, experts, spread = layouts.tokens / tp, layouts.model.experts / ep, ep > 1
    buffers, even = first_round(tokens, choices, layouts.model.experts, ep), layouts.tokens * choices
    travelling = spread * buffers.even * ep
    parts = 1 + (travelling * layouts.model.hidden * layouts.itemsize >= HALVES_FROM_BYTES)
    plain = even / experts >= PLAIN_MATMULS_FROM_ROWS
    fused, blocks = _has_kernel(layouts, group) & ~plain, np.where(plain, PLAIN_BLOCKS, BlockLoop.blocks_a_group)
    block = np.where(fused, KERNEL_BLOCK, 2 ** np.floor(np.log2(np.maximum(even / parts / (blocks * experts), 1))))
    padding = parts * experts * (block - 1)
    slots = np.floor((np.where(spread, buffers.rows * tp, even) + padding) / block) * block
    multiplied = np.minimum(slots, even + padding / 2)
    return Rows(choices, spread * buffers.sent, buffers.received, slots, multiplied, travelling, block, parts, fused)


def matrices_of(layouts: "Layouts", group: Group) -> list[Weight]:
    """The experts' matrices in one of the group's layers."""
    weights = (layouts.blueprint.weights[name] for name in group.layer.names)
    return [weight for weight in weights if weight.role == "expert"]


def _has_kernel(layouts: "Layouts", group: Group) -> Values:
    fits = layouts.cluster.kernels.has_grouped_matmul and layouts.config.train.precision != "fp32"
    for weight in matrices_of(layouts, group):
        for axis, size in zip(weight.axes[-2:], weight.shape[-2:], strict=True):
            fits = fits & (size / (layouts.choices.tp if axis in RULES else 1) % WIDTH_MULTIPLE == 0)
    return fits


def busiest_share(layouts: "Layouts") -> Values:
    """The most rows that a rank gets, over the even share."""
    return looked_up(functools.partial(_busiest, layouts.model.experts, layouts.model.layers), layouts.choices.ep)[0]


@functools.lru_cache(maxsize=256)
def _busiest(experts: int, layers: int, ranks: int) -> tuple[float]:
    return (float(np.mean(busiest_shares(experts, ranks, layers))) if ranks > 1 else 1,)


def saved_entries(layouts: "Layouts", group: "Layers") -> Values:
    """Of the tokens that have arrived over `ep`, and of the slots that are saved though not in use."""
    rows = group.rows
    spare = (rows.slots - rows.multiplied) * group.costs.saved.per_row / layouts.itemsize
    # Backward needs the tokens only for the gradient of the experts' weights.
    return rows.received * (layouts.choices.ep > 1) * group.experts_train * layouts.model.hidden + spare


def crosses_nodes(layouts: "Layouts") -> Values:
    choices = layouts.choices
    local = rates.ranks_in_node(layouts.cluster, choices.ep, choices.tp * choices.cp)
    return (choices.ep > local) & (layouts.gpus > layouts.cluster.gpus_per_node)


def sends_blocks(layouts: "Layouts") -> Values:
    """Whether the exchange sends whole buffers, and not only the tokens."""
    return crosses_nodes(layouts) | ((layouts.config.parallel.exchange == "blocks") & (layouts.choices.ep > 1))


def entries_per_move(layouts: "Layouts", group: "Layers") -> Values:
    """Read and written in memory when tokens go to their experts or come back."""
    rows = group.rows
    # Across nodes, the tokens are copied into blocks and out of them.
    buffers = layouts.choices.tp + 4 * sends_blocks(layouts)
    return (rows.slots + buffers * rows.received + 2 * rows.sent) * layouts.model.hidden


def expert_transfers(layouts: "Layouts", group: "Layers") -> Iterator[Transfer]:
    """As the portable exchange sends them, in whole buffers."""
    choices, rows, again = layouts.choices, group.rows, group.recomputed_share
    row, numbers = layouts.model.hidden * layouts.itemsize, rows.choices * FP32
    for when, costs in group.costs.passes.items():
        moves, backward = costs.row_moves, (when == "backward") & (costs.row_moves > 0)
        # Backward gathers the tokens over `tp` again, but those that arrived over `ep` are saved.
        spared = backward * (1 - again)
        # A token's gates and experts go with it, and the gates' gradients come back.
        labels = (moves > 0) * (1 + backward * again)
        for size, count in (row, moves - spared), (2 * numbers, labels):
            ranks = choices.ep, choices.tp * choices.cp
            # One half travels while the other is multiplied, but the first to leave and the last to return cannot.
            yield Transfer("ep", when, "exchange", rows.received * size, count, *ranks, overlaps=(rows.parts - 1) / 2)
        for size, count in (row, moves), (numbers, 2 * labels - backward):
            yield Transfer("tp", when, "all_gather", rows.received * choices.tp * size, count, choices.tp, 1)


def exchange_seconds(layouts: "Layouts", rows: Rows, cluster: Cluster, transfer: Transfer, local: Values) -> Values:
    """Of one `exchange` on GPUs."""
    used = transfer.size * rows.travelling * busiest_share(layouts) / rows.received
    ragged = ragged_seconds(cluster, used, transfer.ranks * updates_a_peer(transfer.ranks))
    whole = collective_seconds(cluster, "all_to_all", transfer.size, transfer.ranks, local)
    return np.where(sends_blocks(layouts), whole, ragged)
