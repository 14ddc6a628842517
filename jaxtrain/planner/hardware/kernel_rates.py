"""How fast each kind of kernel runs. `explain --target` prices a compiled step at these rates."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from jaxtrain.settings.section import NonNegative, Positive, Section, Size

Fraction = Annotated[NonNegative, Field(le=1)]
H100_TFLOPS, H100_MEMORY_GBPS, H100_NODE_GBPS = 989, 3350, 352
# `make estimate-accuracy` fails unless this is what it finds.
KNOWN_ERROR = (
    "On 11 steps of MaxText that others timed on H100s, the estimate was from 11% too fast to 10% too slow, "
    "and 2% too fast in the median."
)


class KernelRates(Section):
    """The defaults are an H100's. docs/performance.md gives the source of each."""

    matmul_tflops: Positive = 720
    """Large bf16 matmuls."""
    multiprocessors: Size = 132
    """A matmul with too few tiles to keep them all busy runs slower."""
    fp8_speed_up: Positive = 2.05
    """The speed of FP8 matmuls over that of bf16 ones."""
    fp8_gradient_share: Annotated[Positive, Field(le=1)] = 0.87
    """The share of that speed that backward's FP8 matmuls reach. They accumulate in fp32."""
    exact_matmul_tflops: Positive = 45
    """fp32 matmuls that may not round to TF32, such as a router's."""
    grouped_matmul_tflops: Positive = 605
    """For wide experts with many rows. See `rates.grouped_share`."""
    grouped_fp8_speed_up: Positive = 1.55
    """The speed of `mosaic_fp8`'s kernels over that."""
    has_grouped_matmul: bool = True
    """Whether the experts' kernel runs here, as on Hopper. If not, the planner prices a loop of plain matmuls."""
    cudnn_forward_64_tflops: Positive = 365
    """Attention on rows of 8,192, with heads of up to 64. Wider heads run at the rate for 128."""
    cudnn_backward_64_tflops: Positive = 327
    cudnn_forward_128_tflops: Positive = 500
    cudnn_backward_128_tflops: Positive = 400
    pallas_forward_64_tflops: Positive = 271
    pallas_backward_64_tflops: Positive = 262
    pallas_forward_128_tflops: Positive = 318
    pallas_backward_128_tflops: Positive = 297
    memory_gbps: Positive = 2800
    """The memory bandwidth that all other kernels reach."""
    recurrence_share: Annotated[Positive, Field(le=1)] = 0.5
    """The share of that which the fused recurrences reach."""
    kernel_us: NonNegative = 2.5
    """The time to launch a kernel."""
    hidden_copy_share: Fraction = 0.0
    """The share of a copy within the GPU that a matmul beside it hides."""
    host_sync_us: NonNegative = 40
    """The time for the host to read a loop's condition from the GPU."""
    host_gbps: Positive = 50
    """The bandwidth between the GPU and the host's memory, in each direction."""
    node_collective_us: NonNegative = 20
    """The least that a collective takes inside a node."""
    cross_collective_us: NonNegative = 60
    """The least latency of one that crosses nodes."""
    node_hop_us: NonNegative = 1.9
    """The latency of a hop inside a node, and of one between nodes, in a ring that crosses nodes."""
    cross_hop_us: NonNegative = 4.0
    all_to_all_share: Annotated[Positive, Field(le=1)] = 0.96
    """The share of `network.node_gbps` that a large all-to-all of fixed size reaches."""
    ragged_share: Annotated[Positive, Field(le=1)] = 0.45
    """The same for a ragged one with enough updates, each of which moves at most `ragged_update_gbps`."""
    ragged_update_gbps: Positive = 1.1
    hidden_all_to_all_share: Fraction = 0.69
    """The largest share of an all-to-all, and of a ragged one, that can overlap with compute."""
    hidden_ragged_share: Fraction = 0.165
    overlap_slowdown: Fraction = 0.189
    """The seconds of compute that are lost for each second of a collective that overlaps with it."""

    def memory_seconds(self, moved_bytes: Any) -> Any:
        return moved_bytes / (self.memory_gbps * 1e9)

    def host_seconds(self, copied_bytes: Any) -> Any:
        return copied_bytes / (self.host_gbps * 1e9)

    def matmul_seconds(self, flops: Any, tflops: Any, moved_bytes: Any) -> Any:
        """The roofline: arithmetic or memory traffic, whichever takes longer."""
        return np.maximum(flops / (tflops * 1e12), self.memory_seconds(moved_bytes))

    def most_hidden(self, collective: str) -> float:
        """The share of a collective's time that compute can hide at best."""
        shares = {"all_to_all": self.hidden_all_to_all_share, "ragged_all_to_all": self.hidden_ragged_share}
        return shares.get(collective, 1)

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def scaled(self, factors: Mapping[str, float]) -> dict[str, float]:
        """For each key of `FOLLOWERS` in `factors`, its rates times that factor."""
        return {name: getattr(self, name) * factor for key, factor in factors.items() for name in FOLLOWERS[key]}


_MATMULS = "matmul_tflops", "exact_matmul_tflops", "grouped_matmul_tflops"
# A profile's coarser figures, and the rates that change in proportion to each unless they are given.
FOLLOWERS = {
    "efficiency.matmul": _MATMULS,
    "efficiency.attention": tuple(it for it in KernelRates.model_fields if it.startswith(("cudnn", "pallas"))),
    "efficiency.memory": ("memory_gbps",),
    "network.node_latency_us": ("node_collective_us", "node_hop_us"),
    "network.cross_latency_us": ("cross_collective_us", "cross_hop_us"),
}
