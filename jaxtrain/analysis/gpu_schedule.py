"""Reads the GPU compiler's scheduled HLO: which collectives run, how often, and what computes while they do."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from jaxtrain.analysis.hlo import ENTRY, Instruction, Module

KINDS = {
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-reduce": "all_reduce",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "ragged_all_to_all",
    "collective-permute": "ppermute",
}
_MATMUL_OR_ATTENTION = re.compile(r"__cublas|__cudnn|triton|mosaic_gpu|stand_in")


@dataclasses.dataclass(frozen=True)
class Traffic:
    """One kind of collective over one set of axes, per device and step. Bytes are those of the whole buffer."""

    kind: str
    axes: tuple[str, ...]
    count: float
    bytes: float
    overlapped_bytes: float
    """The bytes of the calls that overlap with a matmul or attention, however briefly."""


class GpuProgram(Module):
    """`axis_sizes` is the mesh, outermost axis first."""

    def __init__(self, text: str, axis_sizes: Mapping[str, int]) -> None:
        super().__init__(text)
        self.axis_sizes, self.devices = axis_sizes, math.prod(axis_sizes.values())
        self._holds_compute = functools.cache(lambda name: any(map(self._computes, self.computations[name])))

    def traffic(self) -> list[Traffic]:
        totals: dict[tuple[str, tuple[str, ...]], np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        for op, trips, overlapped in self.collectives():
            size = self.message_bytes(op)
            totals[kind_of(op), self.axes(op)] += trips * np.array([1, size, size * overlapped])
        rows = [Traffic(kind, axes, *map(float, values)) for (kind, axes), values in totals.items()]
        return sorted(rows, key=lambda row: -row.bytes)

    def collectives(self, name: str = ENTRY, trips: float = 1) -> Iterator[tuple[Instruction, float, bool]]:
        """Each collective, how often it runs in a step, and whether compute is scheduled while it is in flight."""
        body = self.computations[name]
        ends = {op.operands[0]: index for index, op in enumerate(body) if op.opcode.endswith("-done")}
        for index, op in enumerate(body):
            hidden = any(map(self._computes, body[index + 1 : ends.get(op.name, 0)]))
            if kind_of(op):
                yield op, trips, hidden
            inner = op.called("body|calls|branch_computations" + "|to_apply" * (op.opcode == "call"))
            for callee in [] if op.opcode.endswith("-done") else inner:
                times = trips * _trips(op) / len(inner)
                yield from ((found, count, hidden or own) for found, count, own in self.collectives(callee, times))

    def message_bytes(self, op: Instruction) -> float:
        """A collective's whole buffer. For a ragged all-to-all with a label, only the rows that it sends."""
        operands = self.operands(op)
        if kind_of(op) == "ragged_all_to_all":
            rows = operands[0].shape[0]
            return operands[0].bytes / rows * (self.rows_sent(op) or rows)
        copies = len(op.first_group(self.devices)) if kind_of(op) == "all_gather" else 1
        return copies * sum(array.bytes for array in operands)

    def rows_sent(self, op: Instruction) -> float | None:
        """From a ragged all-to-all's label. If XLA has rewritten the collective, the label is on its output buffer."""
        if kind_of(op) != "ragged_all_to_all":
            return None
        return op.label("rows") or self.instructions[op.operands[1]].label("rows")

    def axes(self, op: Instruction) -> tuple[str, ...]:
        """The mesh axes along which the members of the collective's first group differ."""
        coordinates = np.unravel_index(op.first_group(self.devices), tuple(self.axis_sizes.values()))
        return tuple(axis for axis, values in zip(self.axis_sizes, coordinates, strict=True) if np.ptp(values))

    def matmul_types(self) -> set[str]:
        """The element types that cuBLAS multiplies, such as `bf16` and `f8e4m3fn`."""
        calls = (op for op in self.instructions.values() if op.target.startswith("__cublas"))
        return {array.dtype for op in calls for array in self.operands(op)[:2]}

    def _computes(self, op: Instruction) -> bool:
        if op.opcode in ("dot", "convolution") or _MATMUL_OR_ATTENTION.search(op.target):
            return True
        return any(map(self._holds_compute, op.called("body|calls|to_apply|branch_computations")))


def kind_of(op: Instruction) -> str:
    """The kind of collective that `op` is or starts, or an empty string."""
    return KINDS.get(op.opcode.removesuffix("-start"), "")


def _trips(op: Instruction) -> float:
    counts = (op.known_trips, op.expected_trips) if op.opcode == "while" else ()
    return next((count for count in counts if count is not None), 1)
