"""The work and traffic of attention, as `parallel.context` runs it."""

from collections.abc import Iterator

import numpy as np

from jaxtrain.config import Config
from jaxtrain.kernels import selection
from jaxtrain.kernels.attention import Use
from jaxtrain.kernels.blockwise_attention import attention_blocks, blocks_met, blocks_met_after_halo
from jaxtrain.parallel.attention_uses import attention_uses
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32
from jaxtrain.planner.costs.transfer import Transfer
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import Values

# The portable kernel moves its scores through memory, so its rate follows the bandwidth and the heads' width. This is
# for heads of 64, and fitted to the estimate that it takes llama3-1b on an H100 to 23% MFU.
PORTABLE_FLOPS_PER_BYTE = 13.3
# A fused kernel works on whole blocks of this many keys, so a window costs a block more than its size.
FUSED_BLOCK = 128


def attention_seconds(layouts: Layouts, group: Layers, cluster: Cluster) -> dict[str, Values]:
    """Of one layer's attention kernels, by pass."""
    kernel, row = _kernel(layouts.config, cluster), layouts.config.data.seq_len
    speed_up = 0.5 if layouts.itemsize == FP32 else 1  # fp32 runs as TF32.
    forward: Values = 0
    backward: Values = 0
    for heads in group.attention:
        if kernel == selection.PORTABLE:
            pairs = attended_pairs(layouts, heads.windows)
            flops = [PORTABLE_FLOPS_PER_BYTE * heads.head_dim / 64 * cluster.gpu.memory_gbps * 1e9] * 2
        else:
            unseen = np.maximum(row - FUSED_BLOCK - heads.windows.astype(float), 0)
            pairs = np.mean(row**2 - unseen**2) / 2 / layouts.choices.cp
            tflops = (cluster.kernel_rates.attention_tflops(kernel, it, heads.head_dim) for it in (True, False))
            flops = [1e12 * speed_up * each for each in tflops]
        products = 2 * layouts.choices.micro_batch * pairs
        forward = forward + products * (heads.queries + heads.outputs) / flops[0]
        backward = backward + products * (3 * heads.queries + 2 * heads.outputs) / flops[1]
    passes = group.costs.passes.items()
    return {kind: costs.attention_forward * forward + costs.attention_backward * backward for kind, costs in passes}


def _kernel(config: Config, cluster: Cluster) -> str:
    if config.train.attention != "auto":
        return config.train.attention
    uses = _uses(config)
    applies = (name for name in selection.FASTEST_FIRST if not selection.limit(name, uses, _capability(cluster)))
    return next(applies, selection.PORTABLE)


def portable_notice(config: Config, cluster: Cluster) -> str | None:
    cause = config.train.attention == "auto" and selection.why_none_applies(_uses(config), _capability(cluster))
    return f"{cause} These times are for {selection.PORTABLE} attention. {selection.PORTABLE_COSTS}" if cause else None


def _capability(cluster: Cluster) -> float:
    """A profile names no architecture, but FP8 came with Hopper."""
    return selection.HOPPER if "fp8" in cluster.gpu.tflops else 8.0


def _uses(config: Config) -> list[Use]:
    data = config.data
    return list(attention_uses(config.model, config.train.precision, config.rows_hold_many_documents, 1, data.seq_len))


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
            yield Transfer("cp", when, "gather", keys * cp, far * gathered * rounds, cp, tp)
            yield Transfer("cp", when, "all_to_all", swapped / 4, ulysses * rounds * 4, cp, tp, overlaps=0.5)
            if far < 1:
                for moved, count in ((keys, rounds), (keys - ids, costs.attention_backward)):
                    yield Transfer("cp", when, "send", moved * part, near * ring * count * pieces, cp, tp)
                    yield Transfer("cp", when, "gather", moved * part, near * gathered * count, cp, tp)
        yield Transfer("cp", "backward", "send", sums, far * ring * cp, cp, tp, overlaps=True)
        yield Transfer("cp", "backward", "gather", sums * cp, far * gathered, cp, tp)
