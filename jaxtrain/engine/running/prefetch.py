"""Reading and placing batches on Grain's background thread, ahead of the steps that use them."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import grain

if TYPE_CHECKING:
    from jaxtrain.data import DataPosition, TrainingData
    from jaxtrain.engine.running.reference_scores import ReferenceScores
    from jaxtrain.step.program import StepProgram

DEPTH = 3


class Batch(NamedTuple):
    arrays: Any
    rows: int
    next_position: "DataPosition"


class _Batches(grain.DatasetIterator):
    """Each step's batch on the devices. A step begins where the last one ended, so they are read in order."""

    def __init__(
        self,
        program: "StepProgram",
        data: "TrainingData",
        steps: range,
        position: "DataPosition",
        reference: "ReferenceScores | None",
    ) -> None:
        super().__init__()
        self._program, self._data, self._steps, self._position = program, data, steps, position
        self._reference = reference

    def __next__(self) -> Batch:
        if not self._steps:
            raise StopIteration
        planned = self._data.plan(self._steps[0], self._position)
        self._steps, self._position = self._steps[1:], planned.next_position
        read = self._reference.added_to(planned.read) if self._reference else planned.read
        return Batch(self._program.place_batch(read, planned.rows), planned.rows, planned.next_position)

    def get_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "position": self._position}

    def set_state(self, state: dict[str, Any]) -> None:
        self._steps, self._position = state["steps"], state["position"]


class Prefetcher:
    """The batches of `steps`, in order. An error in reading one is raised when its step asks for it."""

    def __init__(
        self,
        program: "StepProgram",
        data: "TrainingData",
        steps: range,
        position: "DataPosition",
        reference: "ReferenceScores | None" = None,
    ) -> None:
        # The thread holds one more batch while it waits for room in the buffer.
        batches = _Batches(program, data, steps, position, reference)
        self._ahead = grain.experimental.ThreadPrefetchDatasetIterator(batches, prefetch_buffer_size=DEPTH - 1)
        self._ahead.start_prefetch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ahead.close()

    def take(self) -> tuple[Batch, float]:
        """The next batch, and the seconds spent waiting for it."""
        began = time.perf_counter()
        batch = next(self._ahead)
        return batch, time.perf_counter() - began
