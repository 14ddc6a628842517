"""The time and the workspace of the attention kernel that a run would choose."""

import dataclasses
import functools

import numpy as np

from jaxtrain.config import Config
from jaxtrain.families.registry import Family, find_family
from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.wide_heads import is_too_wide
from jaxtrain.methods import attention, recurrences, rule
from jaxtrain.methods.lineup import Contest
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel.context.costs import AttentionCosts
from jaxtrain.parallel.costing.layouts import Values
from jaxtrain.parallel.traced.attention_uses import attention_uses
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.profiles import Cluster

# The portable kernel moves its scores through memory. Forward writes them in fp32, masks them in place, reads them
# twice, and writes and reads the weights. Backward does so for the scores and for their gradient, with three matmuls.
PORTABLE_BYTES_A_PAIR = {True: 4 + 8 + 2 * 4 + 2 * 2, False: 2 * (4 + 8 + 4 + 2) + 3 * 2}


def attention_seconds(steps: Steps, group: GroupCosts, cluster: Cluster) -> dict[str, Values]:
    """One layer's, by pass."""
    forward, backward = (sum(_seconds(steps, call, cluster, it) for call in group.attention) for it in (True, False))
    passes = group.costs.passes.items()
    return {kind: costs.attention_forward * forward + costs.attention_backward * backward for kind, costs in passes}


def _seconds(steps: Steps, call: AttentionCosts, cluster: Cluster, forward: bool) -> Values:
    kernel, kernels, row = _kernel(steps.config, cluster, call), cluster.kernel_rates, steps.config.data.seq_len
    rows_and_heads = steps.choices.micro_batch * call.heads
    if kernel == attention.PORTABLE.name:
        return kernels.memory_seconds(rows_and_heads * call.blockwise_pairs * PORTABLE_BYTES_A_PAIR[forward])
    head_dim, value_dim = _padded_widths(steps, kernel, call)
    flops_a_pair = 2 * rows_and_heads * rates.multiplied_width(forward, head_dim, value_dim)
    seconds: Values = 0
    for window, share in call.by_window:
        pairs = rates.fused_pairs(row, window)
        keys_a_query = np.minimum(pairs / row, np.where(call.hops > 0, steps.length / 2, row))
        tflops = rates.attention_tflops(kernels, kernel, forward, head_dim, keys_a_query)
        seconds = seconds + share * flops_a_pair * pairs / steps.choices.cp / (tflops * 1e12)
    return seconds / rates.speed_over_bf16(steps.itemsize)


def workspace_bytes(steps: Steps, group: GroupCosts) -> Values:
    """What attention's backward holds beside its operands and results."""
    config, choices, most = steps.config, steps.choices, np.zeros(1)
    spread = np.where(steps.uses("ulysses"), choices.cp, 1)
    for it in group.attention:
        kernel = _kernel(config, steps.cluster, it)
        heads, widths = (it.heads / spread, it.kv_heads / spread), _padded_widths(steps, kernel, it)
        call = cudnn_sizes.Call(choices.micro_batch, steps.length * spread, *heads, *widths)
        if kernel == "cudnn":
            stores_scores = cudnn_sizes.stores_scores(config.train.deterministic, steps.cluster.capability)
            own = call.workspace_bytes(rows_hold_many_documents(config) * call.backward_slots(True), stores_scores)
        else:  # Each query head has a buffer of its own for the gradients of the keys and the values.
            own = call.rows * call.length * call.heads * sum(widths) * steps.itemsize
        most = np.maximum(most, own)
    return most


def portable_notices(config: Config, cluster: Cluster) -> list[str]:
    contests = _contest(config, cluster.capability), *recurrences.contests(config)
    return [f"{notice} These times are for that." for contest in contests for notice in contest.notices]


def _kernel(config: Config, cluster: Cluster, call: AttentionCosts) -> str:
    """tokamax's kernel is priced at the Pallas kernel's rates, which are the slower in tokamax's own timings."""
    if is_too_wide(call.head_dim, call.value_dim):
        return attention.PORTABLE.name
    name = _contest(config, cluster.capability).usual[0].name
    return "pallas" if name == "tokamax" else name


def _contest(config: Config, capability: float) -> Contest:
    return _contest_of(find_family(config.model.family), config, capability)


@functools.lru_cache(maxsize=16)
def _contest_of(family: Family, config: Config, capability: float) -> Contest:
    """`family` is in the cache's key because a config stays equal when its family's code is edited."""
    uses = attention_uses(
        config.model, config.train.precision, rows_hold_many_documents(config), 1, config.data.seq_len
    )
    # One head keeps the kernels' size limits out of the choice. A layout that fits in memory seldom reaches them.
    contest = attention.contest(
        [dataclasses.replace(it, heads=1) for it in uses], capability, config.train.deterministic
    )
    # A plan is for other machines, so a kernel that the user names need not be installed on this one.
    named = [it._replace(limit=None) if it.name == config.train.attention else it for it in contest.methods]
    return rule.narrowed(dataclasses.replace(contest, methods=named), config.train.attention)


def _padded_widths(steps: Steps, kernel: str, call: AttentionCosts) -> tuple[int, int]:
    if kernel == "cudnn":
        packed = rows_hold_many_documents(steps.config)
        return cudnn_sizes.padded_widths(call.head_dim, call.value_dim, packed, steps.cluster.capability)
    return 1 << (call.head_dim - 1).bit_length(), 1 << (call.value_dim - 1).bit_length()
