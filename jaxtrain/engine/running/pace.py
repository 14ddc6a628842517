"""Says once how a GPU run's speed compares with the plan, and where to look if it is far below."""

import statistics
from typing import Any

from jaxtrain import planner
from jaxtrain.engine.starting import elasticity
from jaxtrain.errors import InputError
from jaxtrain.planner.prediction import CAUSES
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify

WARM_UP_STEPS, TIMED_STEPS = 2, 8
# The plan's own error is well inside this.
SLOW_SHARE = 0.7
NOTABLE_WAIT = 0.1


class Pace:
    """Of one layout."""

    def __init__(self, program: StepProgram, notify: Notify) -> None:
        self._program, self._notify, self._device = program, notify, program.mesh.devices.flat[0]
        self._steps: list[tuple[float, float, int]] = []
        self.has_spoken = self._device.platform != "gpu"

    def add_step(self, seconds: float, data_wait_s: float, rows: int) -> None:
        if not self.has_spoken:
            self._steps.append((seconds, data_wait_s, rows))

    def is_due(self, is_last: bool) -> bool:
        return not self.has_spoken and len(self._steps) >= WARM_UP_STEPS + (1 if is_last else TIMED_STEPS)

    def speak(self) -> None:
        self.has_spoken, rows = True, self._steps[-1][2]
        seconds, waits, _ = zip(*(step for step in self._steps[WARM_UP_STEPS:] if step[2] == rows), strict=True)
        try:
            hardware = elasticity.hardware_of(self._program.config, self._device.platform, self._device.device_kind)
            plan = planner.predict(self._program.config.replace(train={"global_batch": rows}), hardware)
        except InputError as error:
            self._notify(f"There is no plan to compare this run's speed with: {error}")
            return
        for line in comparison(plan, statistics.median(seconds), statistics.median(waits), self._program.lineup):
            self._notify(line)


def comparison(plan: planner.Prediction, step_time_s: float, data_wait_s: float, lineup: Any) -> list[str]:
    share = plan.step_time_s / step_time_s
    line = (
        f"Speed: {share * plan.tokens_per_s_per_gpu:,.0f} tokens/s a GPU measured, {share:.0%} of the "
        f"{plan.tokens_per_s_per_gpu:,.0f} planned for {plan.cluster.name}."
    )
    if share >= SLOW_SHARE:
        return [line]
    places = []
    if data_wait_s > NOTABLE_WAIT * step_time_s:
        places.append(f"Each step waits {data_wait_s:.2g} s for its data: put the token store on a faster disk.")
    if lineup.attention.name == "blockwise":
        places.append("Attention runs on the portable kernel; the lines before the first step say why.")
    if plan.config.mesh.devices > 1:
        axis = max(plan.config.mesh.sizes, key=plan.time.__getitem__)
        places.append(
            f"The plan's largest transfer is {CAUSES[axis]}. `jaxtrain doctor --full` measures the links, names a "
            "slow GPU, and says if NCCL has fallen back to TCP."
        )
    places.append(
        "train.profile_steps=10-12 traces three steps; `jaxtrain explain --target` lists what they should hold."
    )
    return [f"warning: {line}", *(f"  {place}" for place in places)]
