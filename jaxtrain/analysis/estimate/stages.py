"""What each pipeline stage does in each tick. All stages share one compiled program, which does not show that."""

import collections
import math
from collections.abc import Collection

import numpy as np

from jaxtrain.analysis.estimate.tally import CannotPrice
from jaxtrain.analysis.gpu_schedule import GpuProgram, kind_of
from jaxtrain.analysis.hlo import Instruction
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.parallel.executor.timetable import timetable
from jaxtrain.parallel.layout import defers_gradient
from jaxtrain.schedules import Ends, Table, assign_slots

PASSES = ("forward", "backward", "weight")
ACTIONS = (*PASSES, "embed", "head", "embed_gradient")
# The compiled program names the method of `parallel/executor/ticks.py` that each instruction came from.
METHODS = {f"_Ticks._{action}": action for action in ACTIONS}
LOOP_OVER_TICKS = "_Ticks.run"


def actions_without_work(blueprint: Blueprint) -> list[str]:
    """The actions that would only compute gradients of frozen weights. The compiler removes them."""
    has_work = {
        "weight": any(map(defers_gradient, blueprint.trained.values())),
        "embed_gradient": blueprint.embedding_trains,
    }
    return [action for action, works in has_work.items() if not works]


class Stages:
    """`loads` is the work of each [stage, chunk], in any unit."""

    def __init__(self, table: Table, loads: np.ndarray, ends: Ends) -> None:
        self.count, columns = table.stages, timetable(table, assign_slots(table), ends)
        amounts = {action: columns[action].astype(float) for action in ACTIONS if action in columns}
        for kind in amounts.keys() & PASSES:
            if table.aligned:
                amounts[kind][:] = amounts[kind].max(1, keepdims=True)
        self._chances = {action: amount.mean() for action, amount in amounts.items()}
        for kind in () if table.aligned else amounts.keys() & PASSES:
            # The program's labels give each pass the average chunk's layers.
            amounts[kind] *= loads[np.arange(table.stages), columns[f"{kind}.chunk"]] / loads.mean()
        self.ticks = [dict(zip(amounts, row, strict=True)) for row in zip(*amounts.values(), strict=True)]

    def is_tick_loop(self, schedule: GpuProgram, op: Instruction) -> bool:
        callers = [frame.function for frame in schedule.frames(op)[:1]]
        return op.opcode == "while" and callers == [LOOP_OVER_TICKS]

    def action_of(self, schedule: GpuProgram, op: Instruction) -> str | None:
        """Which action a loop inside a tick is. None if the loop runs in every tick."""
        if op.known_trips is not None or not op.expected_trips:
            return None
        frames = (frame for inner in schedule.within(op) for frame in schedule.frames(inner))
        votes = collections.Counter(METHODS[frame.function] for frame in frames if frame.function in METHODS)
        # An instruction that the compiler shares between actions names only one of them, so the majority decides.
        for action, _ in votes.most_common():
            if math.isclose(self._chances.get(action, 0), op.expected_trips, abs_tol=1e-5):
                return action
        return None

    def peers(self, schedule: GpuProgram, op: Instruction) -> np.ndarray:
        """[stage, stage]: whom each stage sends to or receives from in this collective, and itself."""
        if kind_of(op) != "ppermute":
            return np.ones((self.count, self.count))
        peers = np.eye(self.count)
        senders, receivers = (np.array(op.pairs()) // (schedule.devices // self.count)).T
        peers[senders, receivers] = peers[receivers, senders] = 1
        return peers

    def check(self, schedule: GpuProgram, without_work: Collection[str] = ()) -> None:
        """If an action is not found in the program, no stage waits for it, and the estimate would be too good."""
        loops = [op for op in schedule.instructions.values() if self.is_tick_loop(schedule, op)]
        found = {self.action_of(schedule, op) for loop in loops for op in schedule.body(loop) if op.opcode == "while"}
        found |= set(without_work)
        if missing := [action for action, chance in self._chances.items() if chance < 1 and action not in found]:
            raise CannotPrice(None, f"a pipeline whose `{missing[0]}` action has no source lines")
