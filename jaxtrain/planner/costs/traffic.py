"""Collects the collectives that the strategies state."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxtrain.parallel.costing.layouts import Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.data import costs as zero
from jaxtrain.parallel.expert import costs as expert
from jaxtrain.parallel.overlap import costs as overlap
from jaxtrain.parallel.pipeline import costs as pipeline
from jaxtrain.parallel.tensor import costs as tensor
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps


def layer_transfers(steps: Steps, group: GroupCosts) -> list[Transfer]:
    found: list[Transfer] = []
    for when, costs in group.costs.passes.items():
        found += tensor.layer_transfers(steps, when, group.total(costs.gathered), costs.gathers)
        for call in group.attention:
            found += call.transfers(when, costs.attention_forward, costs.attention_backward)
        for recurrence in group.recurrences:
            found += recurrence.transfers(when, group.slots.recomputed)
        if group.rows.choices:
            found += expert.transfers(steps, group.rows, when, costs.row_moves, group.experts_recomputed)
    of_weights = zero.layer_transfers(steps, group.shards, group.slots.cold_starts)
    return [*_live(of_weights), *(overlap.paired(steps, it) for it in _live(found))]


def micro_batch_transfers(steps: Steps) -> list[Transfer]:
    """Those of the embedding and the head. They do not depend on the schedule."""
    blueprint, uses = steps.blueprint, steps.outer_uses
    at_entry = [
        *zero.outer_transfers(steps, steps.tables, uses.tables),
        *zero.outer_transfers(steps, zero.shards_of(steps, blueprint.dense_names("embed")), uses.embedding),
        *tensor.embedding_transfers(steps, uses.tables),
    ]
    of_head = [steps.head, *zero.shards_of(steps, blueprint.dense_names("final_norm", "head"))]
    at_exit = [
        *zero.outer_transfers(steps, of_head, uses.head),
        *tensor.head_transfers(steps, steps.logits),
        *pipeline.head_transfers(steps, steps.stream),
    ]
    ends = (blueprint.embedding, at_entry), (blueprint.head, at_exit)
    return [it._replace(share_of_stages=steps.share_running(table)) for table, found in ends for it in _live(found)]


def step_transfers(steps: Steps) -> list[Transfer]:
    """Those that run once a step, or once a tick."""
    found = [*zero.step_transfers(steps, steps.all_shards), pipeline.sends(steps, steps.stream)]
    for group in steps.groups:
        found += zero.first_prefetch(steps, group.shards, group.slots.cold_starts)
    return _live(found)


def _live(transfers: Iterable[Transfer]) -> list[Transfer]:
    """A collective among one rank does not run."""
    counted = (transfer._replace(count=transfer.count * (transfer.ranks > 1)) for transfer in transfers)
    return [transfer for transfer in counted if np.any(transfer.count)]


def step_traffic(steps: Steps) -> Iterator[tuple[Transfer, Values]]:
    """Each transfer with its bytes over a whole step, as `explain` counts them."""
    for it in micro_batch_transfers(steps) + step_transfers(steps):
        yield it, it.size * it.count * it.share_of_stages * steps.repeats[it.when]
    for group in steps.groups:
        for it in layer_transfers(steps, group):
            yield it, it.size * it.count * steps.passes(group, it.when)
