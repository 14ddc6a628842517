"""When a run saves between its planned steps, and when it stops because it can no longer save."""

import time
from typing import TYPE_CHECKING, Any

from jaxtrain.checkpoints import run_folder
from jaxtrain.checkpoints.writer import CheckpointWriter
from jaxtrain.errors import InputError
from jaxtrain.files.place import FAILURES, Displaced

if TYPE_CHECKING:
    from jaxtrain.step.program import TrainState

# A run stops once this many saves in a row have failed. One that fails is tried again after at most this long.
MOST_FAILED_SAVES = 3
RETRY_S = 300


class Saver:
    """Every process must make the same calls, but for `is_overdue`."""

    def __init__(self, writer: CheckpointWriter) -> None:
        self._writer = writer
        self._last_save_at = time.monotonic()
        self._tries = 0
        """Saves begun since the last that is known to be whole."""

    def check_can_save(self, steps: range) -> None:
        """Raises InputError now if a save in one of these steps would fail."""
        writer, settings = self._writer, self._writer.program.config.checkpoint
        room = writer.rehearse(steps)
        if steps.start > 1:  # A run under way is not held up by saves that are far off, or may never come.
            settings = settings.model_copy(update={"keep_every": 0, "every_minutes": 0})
        problem = None
        if room and (shortage := room.shortage(settings)):
            problem = (
                f"{writer.store.home} has no room for the checkpoints: {shortage}. "
                f"Or make room, or give another {writer.store.key}."
            )
        writer.team.settle(problem, blame=False)

    def is_overdue(self) -> bool:
        writer, waited = self._writer, time.monotonic() - self._last_save_at
        if writer.has_failed and (waited >= RETRY_S or self._tries >= MOST_FAILED_SAVES):
            return True
        return 0 < 60 * writer.program.config.checkpoint.minutes <= waited or bool(writer.destination.moves())

    def save(self, state: "TrainState", contents: dict[str, Any]) -> None:
        writer = self._writer
        writer.wait()
        has_moved = self._follow_moves()
        self._tries = self._tries if writer.failure else 0
        if self._tries >= MOST_FAILED_SAVES and not has_moved:
            raise self._unsaved(f"{self._tries} saves in a row")
        if writer.program.config.checkpoint.saves and contents["progress"]["step"] not in (0, writer.saved_step):
            writer.save(state, contents)
            self._last_save_at, self._tries = time.monotonic(), self._tries + 1
        if has_moved:
            writer.wait()
            raise self._moved()

    def wait(self) -> None:
        self._writer.wait()
        if self._follow_moves():
            raise self._moved()

    def finish(self) -> None:
        """Raises OSError unless the last save is whole, and the store has the summary, which is written after it."""
        self.wait()
        writer, destination = self._writer, self._writer.destination
        if writer.failure:
            raise self._unsaved("the last save")
        if writer.team.rank or writer.store.is_run_folder or not writer.program.config.checkpoint.saves:
            return
        try:
            destination.confirm()
            run_folder.copy_to_store(destination.folder, writer.store)
        except (*FAILURES, Displaced) as error:
            raise OSError(
                f"the summary was not copied to {writer.store.home}: {str(error).rstrip('.')}. {self._kept()}; the "
                "same command copies the summary."
            ) from None

    def _follow_moves(self) -> bool:
        """Whether the folder or the store has moved. Any further save then goes to the new place."""
        writer = self._writer
        moves = writer.team.on_first(writer.destination.moves)
        if gone := [old for old, new in moves.items() if new is None]:
            raise InputError(
                f"{gone[0]} was moved or deleted while this run used it, so the run stops. If it was moved, the same "
                "command with its new path goes on from the last checkpoint."
            )
        if moves:
            writer.destination = writer.destination.after(moves)
        return bool(moves)

    def _moved(self) -> InputError:
        """Bad input and no failure, since a launcher would start again from step 1 at the old path."""
        folder, store = self._writer.destination.folder, self._writer.store
        again = f"--out {folder}" + ("" if store.is_run_folder else f" checkpoint.store={store.home}")
        return InputError(f"the run stops, since its folder was moved. {self._kept()}; {again} goes on.")

    def _unsaved(self, what: str) -> OSError:
        folder, cause = self._writer.destination.folder, self._writer.failure
        return OSError(f"{what} of {folder} failed: {cause}. {self._kept()}; the same command goes on.")

    def _kept(self) -> str:
        step = self._writer.saved_step
        return f"The last checkpoint is that of step {step}" if step else "It has no checkpoint"
