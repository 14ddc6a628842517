"""The work and traffic of attention, as `parallel.context` runs it."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jaxtrain.config import Config
from jaxtrain.families.registry import Family, find_family
from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.blockwise_attention import attention_blocks, blocks_met, blocks_met_after_halo
from jaxtrain.methods import attention, rule
from jaxtrain.methods.lineup import Contest
from jaxtrain.parallel.traced.attention_uses import attention_uses
from jaxtrain.planner.costs.groups import Heads, Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32
from jaxtrain.planner.costs.transfer import Transfer
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import Values, attention_tflops

# The portable kernel moves its scores through memory. Forward writes them in fp32, masks them in place, reads them
# twice, and writes and reads the weights. Backward does so for the scores and for their gradient, with three matmuls.
PORTABLE_BYTES_A_PAIR = 4 + 8 + 2 * 4 + 2 * 2, 2 * (4 + 8 + 4 + 2) + 3 * 2
# A fused kernel works on whole blocks of this many keys, so a window costs a block more than its size.
FUSED_BLOCK = 128


def attention_seconds(layouts: Layouts, group: Layers, cluster: Cluster) -> dict[str, Values]:
    """Of one layer's attention kernels, by pass."""
    kernel, row = _kernel(layouts.config, cluster), layouts.config.data.seq_len
    forward: Values = 0
    backward: Values = 0
    for heads in group.attention:
        head_dim, value_dim = _padded_widths(layouts, kernel, heads)
        rows_and_heads = layouts.choices.micro_batch * heads.queries / heads.head_dim
        if kernel == attention.PORTABLE.name:
            pairs, bytes_per_s = attended_pairs(layouts, heads.windows), cluster.kernel_rates.memory_gbps * 1e9
            forward = forward + rows_and_heads * pairs * PORTABLE_BYTES_A_PAIR[0] / bytes_per_s
            backward = backward + rows_and_heads * pairs * PORTABLE_BYTES_A_PAIR[1] / bytes_per_s
            continue
        speed_up = 0.5 if layouts.itemsize == FP32 else 1  # fp32 runs as TF32.
        for window, count in zip(*np.unique(heads.windows, return_counts=True), strict=True):
            pairs = (row**2 - max(row - FUSED_BLOCK - float(window), 0) ** 2) / 2
            keys = np.minimum(pairs / row, np.where(layouts.hops > 0, layouts.length / 2, row))
            teraflops = 2e-12 * rows_and_heads * pairs / layouts.choices.cp * count / len(heads.windows) / speed_up
            rates = [attention_tflops(cluster.kernel_rates, kernel, it, head_dim, keys) for it in (True, False)]
            forward = forward + teraflops * (head_dim + value_dim) / rates[0]
            backward = backward + teraflops * (3 * head_dim + 2 * value_dim) / rates[1]
    passes = group.costs.passes.items()
    return {kind: costs.attention_forward * forward + costs.attention_backward * backward for kind, costs in passes}


def workspace_bytes(layouts: Layouts, group: Layers) -> Values:
    """What attention's backward holds beside its operands and results."""
    config, choices, most = layouts.config, layouts.choices, np.zeros(1)
    kernel, spread = _kernel(config, layouts.cluster), np.where(layouts.uses("ulysses"), choices.cp, 1)
    for heads in group.attention:
        count, widths = heads.queries / heads.head_dim / spread, _padded_widths(layouts, kernel, heads)
        call = cudnn_sizes.Call(choices.micro_batch, layouts.length * spread, count, heads.kv_heads / spread, *widths)
        if kernel == "cudnn":
            stores_scores = cudnn_sizes.stores_scores(config.train.deterministic, layouts.cluster.capability)
            own = call.workspace_bytes(config.rows_hold_many_documents * call.backward_slots(True), stores_scores)
        else:  # Each query head has its own share of the keys' and the values' gradients.
            own = call.rows * call.length * call.heads * sum(widths) * layouts.itemsize
        most = np.maximum(most, own)
    return most


def portable_notice(config: Config, cluster: Cluster) -> str | None:
    notices = _contest(config, cluster.capability).notices
    return f"{notices[0]} These times are for it." if notices else None


def _kernel(config: Config, cluster: Cluster) -> str:
    """tokamax's is priced as Pallas's, the slower of the two in its own timings."""
    name = _contest(config, cluster.capability).usual[0].name
    return "pallas" if name == "tokamax" else name


def _contest(config: Config, capability: float) -> Contest:
    return _contest_of(find_family(config.model.family), config, capability)


@functools.lru_cache(maxsize=16)
def _contest_of(family: Family, config: Config, capability: float) -> Contest:
    """A config names its family, but does not show that its code has changed."""
    uses = attention_uses(config.model, config.train.precision, config.rows_hold_many_documents, 1, config.data.seq_len)
    # A limit on the size of a call depends on the layout, and one that fits in memory seldom reaches it.
    contest = attention.contest(
        [dataclasses.replace(it, heads=1) for it in uses], capability, config.train.deterministic
    )
    # A plan is for other machines, so what this one has installed is no limit.
    named = [it._replace(limit=None) if it.name == config.train.attention else it for it in contest.methods]
    return rule.narrowed(dataclasses.replace(contest, methods=named), config.train.attention)


def _padded_widths(layouts: Layouts, kernel: str, heads: Heads) -> tuple[int, int]:
    if kernel == "cudnn":
        packed = layouts.config.rows_hold_many_documents
        return cudnn_sizes.padded_widths(heads.head_dim, heads.value_dim, packed, layouts.cluster.capability)
    return 1 << (heads.head_dim - 1).bit_length(), 1 << (heads.value_dim - 1).bit_length()


def share_without_window(layouts: Layouts, windows: np.ndarray) -> float:
    """Of the layers. Only these visit every other rank's keys."""
    return float(np.mean(windows >= layouts.config.data.seq_len))


def _halo(layouts: Layouts, windows: np.ndarray) -> Values:
    """Layers that share a loop all fetch what the widest of their windows needs."""
    widest = windows[windows < layouts.config.data.seq_len].max(initial=1)
    return np.minimum(widest - 1, layouts.config.data.seq_len - layouts.length / 2)


def attended_pairs(layouts: Layouts, windows: np.ndarray) -> Values:
    """Query-key pairs per row and head, averaged over layers. A block that is partly masked is computed whole."""

    def blocks(length: Values) -> tuple[Values, Values]:
        count = attention_blocks(length)
        return count, np.ceil(length / count)

    def causal(length: Values, window: int) -> Values:
        count, size = blocks(length)
        return blocks_met(count, size, window) * size**2

    def under(window: int) -> Values:
        if window >= row:
            zigzag = causal(layouts.length, window) + 2 * (cp - 1) * half**2
        else:
            keys = layouts.length / 2 + _halo(layouts, windows)
            zigzag = 2 * half * blocks_met_after_halo(layouts.length / 2, keys, window) * blocks(keys)[1]
        return np.where(layouts.hops > 0, zigzag, causal(row, window) / cp)

    row = layouts.config.data.seq_len
    cp, half = layouts.choices.cp, np.multiply(*blocks(layouts.length / 2))
    return sum(
        under(window) * count for window, count in zip(*np.unique(windows, return_counts=True), strict=True)
    ) / len(windows)


def context_transfers(layouts: Layouts, group: Layers) -> Iterator[Transfer]:
    cp, tp, tokens, size = layouts.choices.cp, layouts.choices.tp, layouts.tokens, layouts.itemsize
    ring, gathered, ulysses = (layouts.uses(name) for name in ("ring", "all_gather", "ulysses"))
    ids = FP32 * tokens * layouts.config.rows_hold_many_documents
    for heads in group.attention:
        keys, sums = tokens * heads.keys_and_values * size + ids, tokens * heads.keys_and_values * FP32
        swapped = tokens * size * (heads.queries + heads.outputs + group.attended_keys_and_values(heads))
        far, halo = share_without_window(layouts, heads.windows), _halo(layouts, heads.windows)
        # A halo comes a piece at a time round the ring. Gathered, each piece gives its end.
        pieces = np.maximum(np.ceil(2 * halo / layouts.length), 1)
        part = 2 * halo / layouts.length / pieces * ring + np.minimum(2 * halo / layouts.length, 1) * gathered * cp
        near = (1 - far) * (halo > 0)
        for when, costs in group.costs.passes.items():
            rounds = costs.attention_forward + costs.attention_backward
            yield Transfer("cp", when, "send", keys, far * ring * rounds * (cp - 1), cp, tp, overlaps=True)
            yield Transfer("cp", when, "all_gather", keys * cp, far * gathered * rounds, cp, tp)
            yield Transfer("cp", when, "all_to_all", swapped / 4, ulysses * rounds * 4, cp, tp, overlaps=0.5)
            if far < 1:
                for moved, count in ((keys, rounds), (keys - ids, costs.attention_backward)):
                    yield Transfer("cp", when, "send", moved * part, near * ring * count * pieces, cp, tp)
                    yield Transfer("cp", when, "all_gather", moved * part, near * gathered * count, cp, tp)
        yield Transfer("cp", "backward", "send", sums, far * ring * cp, cp, tp, overlaps=True)
        yield Transfer("cp", "backward", "reduce_scatter", sums * cp, far * gathered, cp, tp)
