"""The parts, most valuable first, and the jobs that make up each.

A job is a process of its own: it has the whole GPU, and a kernel that crashes or hangs takes no other job with it.
"""

from typing import Any, NamedTuple

SECONDS_A_PART = 450


class Job(NamedTuple):
    function: str
    """`module.function` in this package. It is given a `job.Context`, then the arguments."""
    arguments: tuple[Any, ...] = ()
    share: int = 1
    """Of the time that its part has left, beside the later jobs' shares."""
    is_peer: bool = False
    """A peer that is missing or breaks fails nothing."""

    @property
    def name(self) -> str:
        return " ".join([self.function, *map(str, self.arguments)])


PARTS = {
    "train": [Job("commands.dense")],
    "kernels": [
        Job("twins.attention", ("cudnn", "packed")),
        Job("twins.attention", ("cudnn", "unpacked")),
        Job("twins.attention", ("pallas", "packed", "unpacked")),
        Job("twins.matmuls_and_steps"),
        *(Job("twins.experts", (name,)) for name in ("mosaic", "mosaic_fp8")),
    ],
    "sizes": [
        Job("hazards.sums_and_workspaces"),
        Job("hazards.deterministic", ("first",), share=2),
        Job("hazards.deterministic", ("second",), share=2),
    ],
    "memory": [Job("hazards.full_pool"), *(Job("hazards.offloaded", (it,)) for it in ("none", "both"))],
    "lora": [Job("commands.lora")],
    "step": [Job("training.beside_the_peer"), Job("torch_peer.train", is_peer=True)],
    "fp8": [Job("training.fp8")],
    "experts": [Job("training.experts")],
    "hybrids": [Job("recurrences.fused"), Job("commands.hybrid", share=2)],
    "sampling": [Job("sampling.beside_the_twin"), Job("sampling.steps", share=3)],
    "rates": [
        Job("rates.matmuls_and_overheads"),
        *(Job("rates.attention", (name,)) for name in ("cudnn", "pallas", "blockwise")),
        *(Job("rates.grouped_matmuls", (name,)) for name in ("mosaic", "loop")),
    ],
    "libraries": [
        Job("twins.attention", ("tokamax", "packed", "unpacked")),
        Job("rates.attention", ("tokamax",)),
        *(Job(job, (name,)) for name in ("tokamax", "cudnn") for job in ("twins.experts", "rates.grouped_matmuls")),
    ],
    "links": [Job("commands.across_gpus", (axis,)) for axis in ("ep", "tp")],
}
