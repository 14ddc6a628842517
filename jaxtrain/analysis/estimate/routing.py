"""How unevenly the router is taken to load the ranks that hold the experts."""

import dataclasses
import math

import numpy as np

from jaxtrain.analysis.gpu_schedule import GpuProgram, kind_of
from jaxtrain.analysis.hlo import Instruction
from jaxtrain.parallel.expert.sizes import LATER_SHARE, busiest_shares, headroom

EXPERTS_FILE = "parallel/expert/dispatch.py"


@dataclasses.dataclass(frozen=True)
class Routing:
    busiest_by_layer: tuple[float, ...] = (1.0,)
    """The rows of the rank that gets the most, over the even share. The others wait for it in every layer."""
    room: float = 1.0
    """What a rank's buffers hold, over the even share."""

    @classmethod
    def skewed(cls, experts: int, ranks: int, layers: int) -> "Routing":
        if ranks == 1 or not experts:
            return cls()
        return cls(busiest_shares(experts, ranks, layers), float(headroom(experts / ranks)))

    @property
    def busiest(self) -> float:
        return float(np.mean(self.busiest_by_layer))

    def further_share(self, schedule: GpuProgram, loop: Instruction) -> float:
        """How much longer the loop runs on the busiest rank. Only the portable loop over its rows does."""
        over_rows = (
            loop.expected_trips and _among_experts(schedule, loop) and not any(map(kind_of, schedule.within(loop)))
        )
        return self.busiest - 1 if over_rows else 0

    def further_rounds(self, schedule: GpuProgram, loop: Instruction) -> float:
        """How often the dispatch runs again, for tokens that overflow the buffers. Even routing never does."""
        kinds = set(map(kind_of, schedule.within(loop)))
        if not (any(kind.endswith("all_to_all") for kind in kinds) or (any(kinds) and _among_experts(schedule, loop))):
            return 0
        overflows = (max(load / self.room - 1, 0) for load in self.busiest_by_layer)
        return float(np.mean([math.ceil(overflow / LATER_SHARE) for overflow in overflows]))


def _among_experts(schedule: GpuProgram, op: Instruction) -> bool:
    return any(frame.file.endswith(EXPERTS_FILE) for frame in schedule.frames(op))
