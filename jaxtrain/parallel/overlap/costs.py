"""Where `parallel.tp_overlap` usually pays, and what it hides. The rates are rough: see `tasks.py`."""

import numpy as np

from jaxtrain.parallel.costing.layouts import OVERLAP, Choices, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.overlap.tasks import EXPERT_FLOPS_PER_S, FLOPS_PER_S, GPUS_A_NODE, rough_seconds
from jaxtrain.settings.run import Config

# If a layer's matmuls take less for a micro-batch, more kernels cost more than the overlap gains.
LEAST_LAYER_S = 2e-3
# Halves slow the compute by a few percent, so there must be this share of its time to hide.
LEAST_TO_HIDE = 0.25
# The share of a collective that compiled steps hide, if there is compute enough.
PAIRED = 0.87


def overlap_on_gpus(config: Config) -> bool | str:
    """As the key says; or where it is unset, as it does until a timing decides."""
    if "parallel.tp_overlap" not in config.unset:
        return config.parallel.tp_overlap
    return OVERLAP[usual_overlap(Layouts(config, Choices(*np.array([Choices.of(config)], float).T)))[0]]


def usual_overlap(layouts: Layouts) -> Values:
    """As an index into `OVERLAP`."""
    choices, zero_seconds, matmul_seconds = layouts.choices, 0.0, 0.0
    for group in layouts.blueprint.groups:
        shards, share = zero.shards_of(layouts, group.layer.names), len(group.layers) / layouts.model.depth
        zero_seconds += share * sum(map(_transfer_seconds, zero.layer_transfers(layouts, shards, 0)))
        matmul_seconds += share * sum(_matmul_seconds(layouts, it) for it in shards)
    halves_pay = (_exchange_seconds(layouts) >= LEAST_TO_HIDE * matmul_seconds) & (zero_seconds <= matmul_seconds)
    # Experts cut a layer into stretches that are too short to hide much of ZeRO's transfers without pairing.
    pairing_pays = bool(layouts.model.experts) & (zero_seconds >= matmul_seconds / 2)
    way = np.select([halves_pay, pairing_pays], [OVERLAP.index(True), OVERLAP.index("unsplit")], OVERLAP.index(False))
    return np.where((choices.tp * choices.ep > 1) & (matmul_seconds >= LEAST_LAYER_S), way, OVERLAP.index(False))


def _exchange_seconds(layouts: Layouts) -> Values:
    """Of `tp` and `ep` in a typical layer. A token goes to as many ranks as it has experts, or to all.

    Two of the four all-to-alls count, since no more than that hides beyond what XLA hides unaided.
    """
    tp, ep, size = layouts.choices.tp, layouts.choices.ep, layouts.activation_bytes
    copies = np.minimum(layouts.model.top_k, ep) if layouts.model.experts else 1
    return (
        _transfer_seconds(Transfer("tp", "layer", "all_gather", size, 5, tp, 1))
        + _transfer_seconds(Transfer("tp", "layer", "all_gather", size * copies, 5, tp, 1))
        + _transfer_seconds(Transfer("ep", "layer", "all_to_all", size * copies / tp, 2, ep, tp * layouts.choices.cp))
    )


def _matmul_seconds(layouts: Layouts, it: zero.Shards) -> Values:
    flops, model = 6 * it.working * layouts.tokens, layouts.model
    if it.like.role == "expert":
        return flops * layouts.choices.ep * model.top_k / model.experts / EXPERT_FLOPS_PER_S
    return flops / FLOPS_PER_S[layouts.config.train.precision]


def _transfer_seconds(it: Transfer) -> Values:
    local = np.clip(GPUS_A_NODE // it.stride, 1, it.ranks)
    return it.count * (it.ranks > 1) * rough_seconds(it.kind, it.size, it.ranks, local, it.arrays)


def paired(layouts: Layouts, transfer: Transfer) -> Transfer:
    """A transfer of a layer's activations, as the layouts run it. Without halves, only backward has work to spare."""
    has_company = (layouts.halves > 1) | (layouts.splits_work & (transfer.axis == "ep")) | (transfer.when != "forward")
    return transfer._replace(
        size=transfer.size / layouts.halves,
        count=transfer.count * layouts.halves,
        overlaps=np.where(layouts.overlaps & has_company, PAIRED, transfer.overlaps),
    )
