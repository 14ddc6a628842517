"""Where `parallel.tp_overlap` usually pays, and what it hides. The rates are rough: see `tasks.py`."""

import numpy as np

from jaxtrain.parallel.costing.layouts import OVERLAP, Choices, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.overlap.tasks import FLOPS_PER_S, GPUS_A_NODE, NODE_BYTES_PER_S, PORT_BYTES_PER_S
from jaxtrain.settings.run import Config

# With fewer in a micro-batch, the kernels are too short to repay being kept apart.
LEAST_TOKENS = 4096
# Halves slow the compute a little. That is lost if ZeRO's transfers take more than this share of the matmuls' time.
MOST_ZERO_SHARE = 1.0
# The share of a collective that compiled steps hide, if there is compute enough.
PAIRED = 0.87


def overlap_on_gpus(config: Config) -> bool | str:
    """As the key says; or where it is unset, as it does until a timing decides."""
    if "parallel.tp_overlap" not in config.unset:
        return config.parallel.tp_overlap
    return OVERLAP[usual_overlap(Layouts(config, Choices(*np.array([Choices.of(config)], float).T)))[0]]


def usual_overlap(layouts: Layouts) -> Values:
    """As an index into `OVERLAP`."""
    choices, model, zero_seconds, matmul_seconds = layouts.choices, layouts.model, 0, 0
    for group in layouts.blueprint.groups:
        shards = zero.shards_of(layouts, group.layer.names)
        zero_seconds += len(group.layers) * sum(_seconds(it) for it in zero.layer_transfers(layouts, shards, 0))
        for it in shards:
            used = it.working * (choices.ep * model.top_k / model.experts if it.like.role == "expert" else 1)
            matmul_seconds += (
                len(group.layers) * 6 * used * layouts.tokens / FLOPS_PER_S[layouts.config.train.precision]
            )
    way = np.where(zero_seconds <= MOST_ZERO_SHARE * matmul_seconds, OVERLAP.index(True), OVERLAP.index("unsplit"))
    return np.where((choices.tp * choices.ep > 1) & (layouts.tokens >= LEAST_TOKENS), way, OVERLAP.index(False))


def _seconds(transfer: Transfer) -> Values:
    local = np.clip(GPUS_A_NODE // transfer.stride, 1, transfer.ranks)
    speed = np.where(local < transfer.ranks, np.minimum(local * PORT_BYTES_PER_S, NODE_BYTES_PER_S), NODE_BYTES_PER_S)
    return transfer.count * transfer.size * (1 - 1 / transfer.ranks) / speed


def paired(layouts: Layouts, transfer: Transfer) -> Transfer:
    """A transfer of a layer's activations, as the layouts run it. Without halves, only backward has work to spare."""
    has_company = (layouts.halves > 1) | (layouts.splits_work & (transfer.axis == "ep")) | (transfer.when != "forward")
    return transfer._replace(
        size=transfer.size / layouts.halves,
        count=transfer.count * layouts.halves,
        overlaps=np.where(layouts.overlaps & has_company, PAIRED, transfer.overlaps),
    )
