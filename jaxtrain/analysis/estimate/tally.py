"""Adds up the time that one device spends on a piece of a program."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jaxtrain.analysis.hlo import Instruction

MATMULS, GROUPED_MATMULS, ATTENTION, OTHER_KERNELS = "matmuls", "grouped matmuls", "attention", "other kernels"
RECURRENCES = "fused recurrences"
HOST_SYNCS, HOST_COPIES = "host syncs", "exposed host copies"
SLOWED, IDLING, SKEW = "compute slowed by collectives", "pipeline idling", "skewed routing"


class CannotPrice(Exception):
    """The program holds an operation whose cost is not known. A guess would make the whole estimate worthless."""

    def __init__(self, op: Instruction | None, what: str) -> None:
        super().__init__(what)
        self.op = op


class Operation(NamedTuple):
    """The instructions of one kind and shape that one line of source made."""

    source: str
    what: str


class Link(NamedTuple):
    """One kind of collective over one set of mesh axes."""

    kind: str
    axes: tuple[str, ...]


_sums: Callable[[], dict[Any, float]] = functools.partial(collections.defaultdict, float)


@dataclasses.dataclass
class TimeSheet:
    parts: dict[str, float] = dataclasses.field(default_factory=_sums)
    """Seconds by kind of work. They sum to the time taken."""
    seconds_by_operation: dict[Operation, float] = dataclasses.field(default_factory=_sums)
    calls_by_operation: dict[Operation, float] = dataclasses.field(default_factory=_sums)
    transfer_seconds: dict[Link, float] = dataclasses.field(default_factory=_sums)
    exposed_seconds: dict[Link, float] = dataclasses.field(default_factory=_sums)
    counts: dict[str, float] = dataclasses.field(default_factory=_sums)
    """`kernels`, `flops` and `other_traffic_bytes`."""

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def spend(self, part: str, seconds: float, operation: Operation, calls: float = 1) -> Self:
        self.parts[part] += seconds
        self.seconds_by_operation[operation] += seconds
        self.calls_by_operation[operation] += calls
        return self

    def add(self, other: "TimeSheet", times: float = 1) -> Self:
        for name, sums in vars(self).items():
            for key, value in getattr(other, name).items():
                sums[key] += times * value
        return self
