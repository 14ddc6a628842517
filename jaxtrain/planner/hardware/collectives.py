"""The time of a collective, by its size, its group and the distance that it crosses. Arguments may be arrays."""

import numpy as np

from jaxtrain.parallel.costing.layouts import Values
from jaxtrain.planner.hardware.kernel_rates import H100_NODE_GBPS, KernelRates
from jaxtrain.planner.hardware.profiles import Cluster

# From XLA's table of collectives timed among the H100s of one node: GB/s of the whole buffer, for buffers
# of 1 MiB, 4 MiB and so on to 4 GiB. The rows are for 2, 4 and 8 GPUs.
SMALLEST_BYTES, GROUPS = 2**20, (2, 4, 8)
H100_GBPS = {
    "all_gather": [
        (60, 137, 278, 417, 489, 538, 550),
        (51, 99, 240, 343, 403, 434, 443),
        (34, 89, 204, 314, 368, 393, 402),
    ],
    "reduce_scatter": [
        (67, 132, 247, 304, 347, 390, 410),
        (36, 99, 240, 299, 347, 371, 383),
        (51, 118, 194, 307, 326, 326, 326),  # The table goes on to 376, but Marin's training reached no more.
    ],
    "all_reduce": [
        (50, 97, 166, 203, 227, 242, 250),
        (24, 71, 110, 170, 189, 198, 202),
        (20, 61, 116, 177, 213, 227, 230),
    ],
    "all_to_all": [
        (29, 75, 211, 396, 519, 624, 643),
        (31, 79, 191, 289, 400, 451, 469),
        (19, 112, 159, 307, 354, 384, 388),
    ],
    "send": [(30, 58, 71, 77, 250, 290, 292)] * 3,
}
# A ring's fixed latency in NCCL's own model. Its hops come on top.
RING_START_US = 14
_USUAL_ALL_TO_ALL_SHARE = KernelRates().all_to_all_share


def collective_seconds(
    cluster: Cluster, kind: str, size: Values, ranks: Values, local: Values, arrays: Values = 1
) -> Values:
    """For a whole buffer of `size` bytes, among `ranks` of which `local` share a node. `kind` is in `H100_GBPS`.

    XLA may have combined several `arrays` into one collective.
    """
    kernels, on_wire = cluster.kernel_rates, size * _wire_share(kind, ranks)
    scale = cluster.network.node_gbps / H100_NODE_GBPS
    scale *= kernels.all_to_all_share / _USUAL_ALL_TO_ALL_SHARE if kind == "all_to_all" else 1
    # A faster link needs a larger message to reach its peak.
    inside = on_wire / (scale * _h100_bytes_per_s(kind, size / scale, local))
    inside = np.maximum(inside, kernels.node_collective_us * 1e-6)
    if not np.any(crosses := local < ranks):
        return inside
    port, peak = cluster.network.cross_gbps * 1e9, scale * _WIRE_BYTES_PER_S[kind][-1, -1]
    if kind in ("send", "all_to_all"):
        leaving = size if kind == "send" else size * (ranks - local) / ranks
        across = np.maximum(leaving / port, on_wire / peak) + kernels.cross_collective_us * 1e-6
    else:
        # Each rank on a node has its own network port, and NCCL runs a ring through each.
        across = on_wire / np.minimum(peak, local * port) + _ring_latency(kernels, kind, ranks, local, arrays)
    return np.where(crosses, across, inside)


def ragged_seconds(cluster: Cluster, size: Values, updates: Values) -> Values:
    """A ragged all-to-all inside a node. XLA's kernel gives each of its `updates` one block of threads."""
    kernels = cluster.kernel_rates
    gbps = np.minimum(updates * kernels.ragged_update_gbps, kernels.ragged_share * cluster.network.node_gbps)
    return size / (gbps * 1e9) + kernels.node_collective_us * 1e-6


def _wire_share(kind: str, ranks: Values) -> Values:
    """The share of the whole buffer that one rank sends."""
    return 1 if kind == "send" else (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


_WIRE_BYTES_PER_S = {
    kind: 1e9 * np.array(rows) * _wire_share(kind, np.array(GROUPS)[:, None]) for kind, rows in H100_GBPS.items()
}


def _h100_bytes_per_s(kind: str, size: Values, ranks: Values) -> Values:
    """Interpolates the table, linearly in the logarithm of the size."""
    table, row = _WIRE_BYTES_PER_S[kind], np.searchsorted(GROUPS[:-1], ranks)
    place = np.minimum(np.log2(np.maximum(size / SMALLEST_BYTES, 1)) / 2, table.shape[1] - 1.000001)
    below = np.asarray(place, int)
    return table[row, below] + (place - below) * np.diff(table)[row, below]


def _ring_latency(kernels: KernelRates, kind: str, ranks: Values, local: Values, arrays: Values) -> Values:
    """As in NCCL's model, a ring pays its latency once for each array, and a tree once for all of them."""
    nodes = ranks / local
    hops = (ranks - nodes) * kernels.node_hop_us + (nodes - 1) * kernels.cross_hop_us
    if kind == "all_reduce":  # NCCL takes a tree where a ring's hops would cost more.
        hops, arrays = 2 * ((local - 1) * kernels.node_hop_us + np.log2(nodes) * kernels.cross_hop_us), 1
    return arrays * np.maximum(RING_START_US + hops, kernels.cross_collective_us) * 1e-6
