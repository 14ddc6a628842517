"""The `checkpoint` section."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from jaxtrain.errors import InputError, naming
from jaxtrain.files.paths import expand_home, is_url, real_path
from jaxtrain.files.place import Place
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.lease import LONGEST_S
from jaxtrain.settings.section import Count, NonNegative, Positive, Section, Size

DEFAULT_MINUTES = 30


class CheckpointConfig(Section):
    """When and where to save, what to keep, and where to branch from."""

    every: Count = 1000
    """Steps between saves. The last step is saved too. With 0, and no `every_minutes`, nothing is saved at all."""
    every_minutes: NonNegative | None = None
    """Also save once this long has passed since the last save. Unset, it is 30, or off if `every` is 0. 0 is off."""
    store: str | None = None
    """A folder, or an `s3://` or `gs://` URL, in place of the run folder's `checkpoints/`."""
    lease_s: Annotated[Positive, Field(ge=1, le=LONGEST_S)] = 60
    """How long a killed run's lease on an object store keeps another host waiting."""
    keep: Size = 3
    """How many of the latest checkpoints to keep."""
    keep_every: Count = 0
    """Multiples of this step are saved as milestones, which are never deleted."""
    load: str | None = None
    """`RUN_DIR` or `RUN_DIR@STEP` to branch from, or a store in its place. The new run counts its steps from 1."""
    load_optimizer: bool = True
    """Take the optimizer's state from `load` too."""

    @field_validator("store", mode="before")
    @classmethod
    def _read_store(cls, value: Any) -> Any:
        if not isinstance(value, str | Path):
            return value
        if not str(value).strip():
            raise InputError("checkpoint.store is empty. Give a folder or a URL, or null for the run's own folder.")
        with naming("checkpoint.store"):
            return str(place_of(str(value)) if is_url(value) else expand_home(value).absolute())

    @property
    def minutes(self) -> float:
        """Between saves by the clock; 0 if there are none."""
        return DEFAULT_MINUTES * bool(self.every) if self.every_minutes is None else self.every_minutes

    @property
    def saves(self) -> bool:
        return bool(self.every or self.minutes)

    def is_milestone(self, step: int) -> bool:
        return self.keep_every > 0 and step % self.keep_every == 0

    def due(self, step: int, last: bool) -> bool:
        return self.saves and (last or (self.every > 0 and step % self.every == 0) or self.is_milestone(step))

    def load_from(self) -> tuple[Place, int | None]:
        """The folder and step that `load` names. A folder may have an @ in its own name."""
        assert self.load
        folder, at, step = self.load.rstrip("/").rpartition("@")
        if not at or "/" in step or real_path(self.load).exists():
            return place_of(self.load), None
        if not re.fullmatch(r"[0-9]{1,18}", step):
            raise InputError(f"checkpoint.load={self.load}: {step!r} is not a step. Write {folder} or {folder}@1000.")
        return place_of(folder), int(step)
