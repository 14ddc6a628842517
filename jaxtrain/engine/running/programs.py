"""Builds a run's step for a layout: races its methods, compiles it, and makes sure that it fits."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.config import Config
from jaxtrain.data import TrainingData
from jaxtrain.engine.starting import host_memory
from jaxtrain.files.place import Place, read
from jaxtrain.files.writing import run_files
from jaxtrain.job import backend, exits
from jaxtrain.job.team import Team
from jaxtrain.methods import racing, record
from jaxtrain.methods.lineup import work_of
from jaxtrain.methods.race import Race, device_bytes
from jaxtrain.planner.hardware.profiles import HEADROOM
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify, size

MIB = 2**20


class Programs:
    """Every process must make the same calls. `own_code` is the user's `optimizer` and `loss`."""

    def __init__(
        self,
        mesh_devices: Sequence[Any],
        data: TrainingData,
        home: Place,
        team: Team,
        notify: Notify,
        **own_code: Any,
    ) -> None:
        self._devices, self._data, self._team, self._notify, self._own_code = mesh_devices, data, team, notify, own_code
        self.memory_bytes = racing.memory_of(mesh_devices, team)
        """What a device can hold."""
        self._record = record.Record.parse(recall(home / record.FILE_NAME, record.MOST_BYTES, team))
        self._names: dict[StepProgram, record.Names] = {}

    def build(self, config: Config, has_alternatives: bool = False) -> StepProgram:
        """Raises MemoryError if it does not fit. With alternatives, it must also leave the allocator its headroom."""
        tokens = self._data.total_steps() * config.train.global_batch * config.data.seq_len
        race = racing.race_of(config, self._devices, self._segments, self._team, tokens)
        occasion, is_deterministic = _occasion(config, self._devices, race), config.train.deterministic
        kept = self._record.latest if is_deterministic else self._record.by_occasion.get(occasion, {})
        race.run(timed=not is_deterministic, kept=kept, binding=is_deterministic)
        race.trial.release()
        try:
            while (excess := self._excess(program := self._program(config, race))) > 0:
                if (is_deterministic and kept) or not race.save_memory(excess):
                    self._accept_if_tight(excess, has_alternatives)
                    break
        finally:
            for notice in race.notices:
                self._notify(notice)
        if race.contests:
            names = {field: method.name for field, method in race.winners.items()}
            self._names[program] = self._record.by_occasion[occasion] = names
        return program

    def check_room(self, program: StepProgram) -> None:
        """Call with its state on the devices. A rank that found no room in the step would leave the rest waiting."""
        if math.isinf(self.memory_bytes):
            return
        memory: Any = program.compile_step(self._most_rows(program.config)).memory_analysis()

        def allocate() -> None:
            for device in program.mesh.local_devices:
                jnp.zeros((memory.temp_size_in_bytes // MIB, MIB), jnp.uint8, device=device).block_until_ready()

        agreeing_on_memory(allocate, self._team)

    def remember(self, program: StepProgram, folder: Path) -> None:
        """That the run trains with this program's methods. Call it while the folder is this run's."""
        if names := self._names.get(program):
            for field, name in names.items():
                if (before := self._record.latest.get(field, name)) != name:
                    self._notify(f"The method for {work_of(field)} was {before} and is now {name}.")
            self._record.latest = names
            self._team.on_first(lambda: run_files.write(folder, record.FILE_NAME, self._record.encode()))

    def _program(self, config: Config, race: Race) -> StepProgram:
        return StepProgram(config, self._devices, race.lineup, weighted=self._data.is_weighted, **self._own_code)

    def _excess(self, program: StepProgram) -> float:
        """The bytes by which its step eats into the headroom, or goes beyond it."""
        if math.isinf(self.memory_bytes):
            return -math.inf
        own = host_memory.shortage(program.config) if self._devices[0].platform == "gpu" else None
        if shortage := self._team.first_problem(own):
            raise MemoryError(shortage)
        needed = device_bytes(program.compile_step(self._most_rows(program.config)))
        return max(self._team.gather(needed)) - (1 - HEADROOM) * self.memory_bytes

    def _accept_if_tight(self, excess: float, has_alternatives: bool) -> None:
        needed, limit = excess + (1 - HEADROOM) * self.memory_bytes, self.memory_bytes
        if needed > limit:
            raise MemoryError(f"the step needs {size(needed)} a device, and each has {size(limit)}")
        problem = f"the step needs {size(needed)} of each device's {size(limit)}, so a fragmented pool may not hold it"
        if has_alternatives:
            raise MemoryError(problem)
        self._notify(f"warning: {problem}. If the run fails or hangs, take a layout from `jaxtrain plan`.")

    @staticmethod
    def _most_rows(config: Config) -> int:
        """Of a batch ramp, the step with the largest micro-batch."""
        sizes = config.data.batch_sizes(config.train.global_batch)
        return max(sizes, key=lambda rows: (config.micro_batch_for(rows), rows))

    def _segments(self) -> np.ndarray:
        batch = self._data.plan(1, self._data.start())
        return batch.read(0, min(batch.rows, 16))["segments"]


def agreeing_on_memory(work: Callable[[], Any], team: Team) -> Any:
    """The result of `work`. Raises MemoryError on all ranks if it ran out of memory on any."""
    result, cause = None, None
    try:
        result = work()
    except Exception as error:
        if not (cause := exits.memory_failure(error)):
            raise
    if cause := team.first_problem(cause):
        raise MemoryError(cause)
    return result


def recall(file: Place, most_bytes: int, team: Team) -> str:
    """Rank 0's copy of a record, or nothing."""

    def text() -> str:
        with contextlib.suppress(OSError, ValueError):
            return read(file, max_bytes=most_bytes).decode()
        return ""

    return team.on_first(text)


def digest(mesh_devices: Sequence[Any], *work: Any) -> str:
    """Of what a timing depends on. Other nodes of the same kind and number count as the same."""
    hardware = mesh_devices[0].device_kind, list(map(backend.node_of, mesh_devices)), jax.__version__
    return hashlib.sha256(repr((hardware, work)).encode()).hexdigest()[:16]


def _occasion(config: Config, mesh_devices: Sequence[Any], race: Race) -> str:
    train = config.train
    sizes = config.model, config.tuning, config.data.seq_len, config.micro_batch, train.precision, train.recomputation
    candidates = [[method.name for method in contest.methods] for contest in race.contests]
    return digest(mesh_devices, str(config.mesh), config.parallel, sizes, candidates)
