"""The collectives of a layout's step, found by tracing it. That needs no device, so any mesh will do."""

import collections
import dataclasses
from typing import NamedTuple

from jaxtrain.analysis import counting
from jaxtrain.config import Config
from jaxtrain.methods.lineup import Lineup
from jaxtrain.parallel.collectives import KINDS
from jaxtrain.parallel.layout import Axes
from jaxtrain.step.program import StepProgram


class AxisTraffic(NamedTuple):
    """All of a step's collectives of one kind over the same axes."""

    kind: str
    axes: Axes
    """Of the seven inner axes, which say exactly who takes part."""
    bytes: float
    """For one device and step, as `explain` counts them."""
    hops: tuple[int, ...]
    """For a `ppermute`, how many ranks further round the ring a device's partners are. Otherwise all are partners."""

    @property
    def name(self) -> str:
        axes = " × ".join(counting.users_axes(self.axes)).replace("replica", "ZeRO groups")
        return f"{self.kind} over {axes}"


@dataclasses.dataclass(frozen=True)
class _Absent:
    """As much of a device as tracing reads."""

    id: int
    platform = device_kind = "absent"


def exchanges(config: Config) -> list[AxisTraffic]:
    """The largest first."""
    program = StepProgram(config, [_Absent(index) for index in range(config.mesh.devices)], Lineup())
    sizes: dict[tuple[str, Axes], float] = collections.defaultdict(float)
    hops: dict[tuple[str, Axes], set[int]] = collections.defaultdict(set)
    for eqn, trips in counting.equations(program.trace_step().jaxpr):
        if eqn.primitive.name in KINDS and trips:
            axes = tuple(eqn.params.get("axes") or eqn.params["axis_name"])
            key, ranks = (KINDS[eqn.primitive.name], axes), program.layout.ranks(axes)
            sizes[key] += trips * counting.buffer_bytes(eqn)
            for source, target in eqn.params.get("perm", ()):
                hops[key] |= {(target - source) % ranks, (source - target) % ranks}
    found = [AxisTraffic(*key, size, tuple(sorted(hops[key]))) for key, size in sizes.items()]
    return sorted(found, key=lambda exchange: -exchange.bytes)
