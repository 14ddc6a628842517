"""The time that a cluster takes for a kernel, or for one of nanotron's collectives. Arguments may be arrays."""

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.planner.hardware.profiles import Cluster

# A ring sends a buffer in slices, so its latency partly overlaps with its transfer.
RING_SHARPNESS = 1.3
# cuBLAS's tiles, and the share of the best speed that each reaches.
TILES = {
    (128, 256): 1,
    (256, 128): 1,
    (128, 192): 0.97,
    (192, 128): 0.97,
    (128, 128): 0.92,
    (64, 128): 0.7,
    (64, 64): 0.5,
}
# The profile's rate is that of large matmuls, whose last wave of tiles leaves this share of the cores busy on average.
USUAL_FILL = 0.97
# cuDNN's causal attention by the length of a row, over its rate at 8,192. From 2,048 up, these are NVIDIA's timings
# on an H200. Shorter rows are extrapolated from those timings' fixed cost for each query.
ROW_LENGTHS = 128, 512, 1024, 2048, 4096, 8192, 16384, 32768
FORWARD_SHARES = 0.13, 0.38, 0.57, 0.75, 0.92, 1, 1, 0.95
BACKWARD_SHARES = 0.09, 0.3, 0.48, 0.68, 0.88, 1, 0.99, 0.98
# A fused attention kernel computes whole blocks of this many keys, so a window costs a block more than its size.
FUSED_BLOCK = 128
# The sizes at which a grouped matmul runs at half of its rate, as fitted to the Mosaic kernel on an H100.
HALF_RATE_DEPTH, HALF_RATE_ROWS = 40, 100


def longer_of(first: Values, second: Values, sharpness: float) -> Values:
    """The time of two things that partly overlap: their sum at a sharpness of 1, the longer one's at infinity."""
    return (first**sharpness + second**sharpness) ** (1 / sharpness)


def peak_flops(cluster: Cluster, precision: str) -> float:
    if (peak := cluster.peak_flops(precision)) is None:
        works = "bf16" if "bf16" in cluster.gpu.tflops else next(iter(cluster.gpu.tflops))
        raise InputError(
            f"train.precision={precision}: cluster {cluster.name} has no gpu.tflops.{precision}. "
            f"train.precision={works} would work."
        )
    return peak


def memory_seconds(cluster: Cluster, moved_bytes: Values) -> Values:
    return moved_bytes / (cluster.gpu.memory_gbps * 1e9 * cluster.efficiency.memory)


def ranks_in_node(cluster: Cluster, ranks: Values, stride: Values) -> Values:
    """How many of a group's members, `stride` devices apart, share a node."""
    per_node, span = cluster.gpus_per_node, ranks * stride
    # Groups that do not tile a node straddle its edge somewhere, and the slowest group sets the pace.
    tiles = (span > per_node) | (np.floor(per_node / span) * span == per_node)
    return np.where(tiles, np.clip(np.floor(per_node / stride), 1, ranks), np.maximum(np.floor(ranks / 2), 1))


def tile_fill(kernels: KernelRates, batches: Values, m: Values, n: Values) -> Values:
    """The share of a matmul's rate that is left when tiles overhang its result, and the last wave leaves cores idle."""
    cores = kernels.multiprocessors

    def with_tile(rows: int, columns: int) -> Values:
        waves = np.ceil(batches * np.ceil(m / rows) * np.ceil(n / columns) / cores)
        return batches * m * n / (waves * cores * rows * columns)

    return np.minimum(np.max([speed * with_tile(*tile) for tile, speed in TILES.items()], 0) / USUAL_FILL, 1)


def speed_over_bf16(itemsize: Values) -> Values:
    """An fp32 matmul runs as TF32, at half the speed."""
    return np.where(itemsize == FP32, 0.5, 1)


def fused_pairs(tokens: int, window: int) -> float:
    """The query-key pairs that a fused kernel computes for one causal row and head."""
    return (tokens**2 - max(tokens - window - FUSED_BLOCK, 0) ** 2) / 2


def multiplied_width(forward: bool, head_dim: int, value_dim: int) -> int:
    """Attention's multiply-adds for one query-key pair. Forward has two matmuls, and backward five."""
    return head_dim + value_dim if forward else 3 * head_dim + 2 * value_dim


def attention_tflops(kernels: KernelRates, kernel: str, forward: bool, head_dim: int, keys_a_query: Values) -> Values:
    """A causal row of n tokens has n / 2 keys a query. With fewer, more of a kernel's time goes to starting blocks."""
    rate = getattr(kernels, f"{kernel}_{'forward' if forward else 'backward'}_{64 if head_dim <= 64 else 128}_tflops")
    if kernel == "pallas" and head_dim > 128 and not forward:
        rate /= 2  # As tokamax's Triton kernel does, for want of registers.
    shares = FORWARD_SHARES if forward else BACKWARD_SHARES
    return rate * np.interp(np.log2(2 * keys_a_query), np.log2(ROW_LENGTHS), shares)


def grouped_share(rows_a_group: Values, k: Values, n: Values) -> Values:
    """The share of `grouped_matmul_tflops` that [rows, k] × [k, n] reaches.

    Where tiles of 128 do not divide n, the kernel computes some columns twice.
    """
    rows = rows_a_group / (rows_a_group + HALF_RATE_ROWS)
    return rows * k / (k + HALF_RATE_DEPTH) * np.where(n < 128, TILES[64, 128], n / (n + -n % 128))


def ring_seconds(cluster: Cluster, size: Values, ranks: Values, local: Values, tree: bool = False) -> Values:
    """One all-gather or reduce-scatter of a buffer of `size` bytes; an all-reduce is two.

    Each of a node's `local` members has its own network port, and NCCL runs one ring through each.
    """
    network, crosses = cluster.network, ranks > local
    gbps = np.where(crosses, np.minimum(network.node_gbps, local * network.cross_gbps), network.node_gbps)
    hops = np.minimum(ranks - 1, 2 * np.log2(ranks)) if tree else ranks - 1
    transfer, waiting = size * (ranks - 1) / ranks / (gbps * 1e9), hops * _latency(cluster, crosses)
    return longer_of(transfer, waiting, RING_SHARPNESS)


def send_seconds(cluster: Cluster, size: Values, crosses: Values) -> Values:
    gbps = np.where(crosses, cluster.network.cross_gbps, cluster.network.node_gbps)
    return size / (gbps * 1e9) + _latency(cluster, crosses)


def stall_seconds(cluster: Cluster, gpus: Values) -> Values:
    """The wait on a congested network, for each collective and each rank beyond the first."""
    return (gpus > cluster.gpus_per_node) * cluster.network.stall_us * 1e-6


def _latency(cluster: Cluster, crosses: Values) -> Values:
    return np.where(crosses, cluster.network.cross_latency_us, cluster.network.node_latency_us) * 1e-6
