"""Writes one checkpoint at a time, in the background, so that it appears whole or not at all.

Every process writes its shards into an unfinished folder and leaves a receipt with their checksums. Once all have
done so, or failed, process 0 finishes the folder with the manifest, and only then deletes old checkpoints.
"""

import contextlib
import importlib
import itertools
import json
import re
import secrets
import threading
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxtrain import __version__
from jaxtrain.checkpoints import branching, folders
from jaxtrain.checkpoints.adapter_sums import sums_of
from jaxtrain.checkpoints.destination import Destination
from jaxtrain.checkpoints.manifest import (
    FORMAT,
    MAX_BYTES,
    Checksums,
    DamagedCheckpoint,
    checksums,
    encode_manifest,
    read_manifest,
    verify_files,
)
from jaxtrain.checkpoints.room import Room
from jaxtrain.checkpoints.run_folder import copy_to_store
from jaxtrain.checkpoints.snapshot import HostShards, Snapshots, key_of
from jaxtrain.checkpoints.store import Store, write_record
from jaxtrain.errors import InputError, Unreachable
from jaxtrain.files.place import FAILURES, MANIFEST, Displaced, Place, cause_of, is_outage, read
from jaxtrain.files.storage.folder import LOCK
from jaxtrain.job.launchers import announce_save
from jaxtrain.job.team import Team
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.step.program import StepProgram, TrainState

REHEARSAL = ".rehearsal-"
# An allowance for each array's entries in the indexes and the manifest.
_INDEX_BYTES = 2048
_barrier_numbers = itertools.count()


def _orbax() -> ModuleType:
    return importlib.import_module("jaxtrain.checkpoints.orbax_writing")


class CheckpointWriter:
    """Every process must make the same calls."""

    def __init__(
        self,
        destination: Destination,
        program: "StepProgram",
        team: Team,
        notify: Notify,
        tokenizer_files: Mapping[str, bytes],
    ) -> None:
        self.destination = destination
        self.program, self.team, self.notify = program, team, notify
        self._tokenizer_files = tokenizer_files
        self.saved_step: int | None = None
        """The step of the newest whole checkpoint, as of the last `wait`."""
        self.failure: str | None = None
        """Why the latest save wrote nothing, as of the last `wait`."""
        self._snapshots = Snapshots(program)
        self._thread: threading.Thread | None = None
        self._step = 0
        weights = program.layout.blueprint.weights
        self._frozen = [f"weights.{name}" for name, weight in weights.items() if weight.is_large_and_frozen]
        self._adapters = [f"weights.{name}" for name, weight in weights.items() if weight.role == "adapter"]
        # On process 0: the latest checkpoint, if its frozen weights can be linked to, and their files' checksums.
        self._linkable: tuple[Place, Checksums] | None = None
        self._error: str | None = None

    @property
    def store(self) -> Store:
        return self.destination.store

    def use(self, program: "StepProgram") -> None:
        """Frozen weights stay linkable, since a checkpoint does not depend on the layout."""
        self.wait()
        self.program, self._snapshots = program, Snapshots(program)

    @property
    def has_failed(self) -> bool:
        """Whether the latest save has failed, as far as this process knows without waiting."""
        return bool(self._error) if self._thread else bool(self.failure)

    def rehearse(self, steps: range) -> Room | None:
        """Saves one number from each process as a checkpoint is saved, and deletes it. Raises if that fails.

        On process 0, returns the room that there is for the saves of `steps`, if it has a known limit.
        """
        place, rank = self.store.checkpoints, self.team.rank
        scratch = place / (REHEARSAL + self.team.on_first(lambda: secrets.token_hex(4)))
        one = np.ones(1, np.float32)
        array = HostShards((self.team.size,), (1,), (), [((slice(rank, rank + 1),), one)], one.dtype)

        def attempt(work: Callable[[], Any]) -> Any:
            try:
                return work()
            except Exception as error:  # Orbax raises bare ones.
                problem = f"a checkpoint cannot be saved in {self.store.home}: {cause_of(error)}"
                if is_outage(error):
                    raise Unreachable(problem) from None
                raise InputError(
                    f"{problem}. Mend that or give another {self.store.key}; checkpoint.every=0 trains without saving."
                ) from None

        rooms: list[Room | None] = []

        def begin() -> str:
            folders.remove_unfinished(self.store)
            return scratch.begin("step").name

        def commit() -> None:
            rooms.append(self._room(self._commit(folder, {"arrays": ["rehearsal"]}), steps))

        try:
            folder = scratch / self.team.on_first(lambda: attempt(begin))
            self.team.agree(lambda: attempt(lambda: self._write_shards(folder, {"rehearsal": array})))
            self.team.on_first(lambda: attempt(commit))
        finally:
            with contextlib.suppress(*FAILURES):
                # Those of killed runs too.
                for leftover in place.entries(REHEARSAL) if rank == 0 else ():
                    if re.fullmatch(r"[0-9a-f]{8}", leftover.removeprefix(REHEARSAL)):
                        (place / leftover).remove()
        return rooms[0] if rooms else None

    def _room(self, rehearsed: Place, steps: range) -> Room | None:
        """The rehearsal shows what a checkpoint takes beside its arrays, and whether files can be linked."""
        if (free := rehearsed.free_bytes()) is None:
            return None
        leaves = jax.tree.leaves_with_path(self.program.portable_state)
        sizes = {key_of(path): leaf.size * leaf.dtype.itemsize + _INDEX_BYTES for path, leaf in leaves}
        beside = sum(size for size, _ in checksums(rehearsed, rehearsed.files()).values())
        can_link = rehearsed.link(rehearsed.parent / "linked", [MANIFEST])
        shared = sum(sizes[key] for key in self._frozen) if can_link else 0
        manifests = filter(None, map(folders.sound_manifest, folders.list_checkpoints(self.store)))
        deletable = [not manifest["milestone"] for manifest in manifests]
        return Room(free + beside, sum(sizes.values()) - shared + beside, shared, steps, deletable)

    def save(self, state: "TrainState", contents: dict[str, Any]) -> None:
        """Returns once the state has been copied to the host. `contents` goes into the manifest."""
        self.wait()
        self._step = step = contents["progress"]["step"]
        name, cause = self.team.on_first(lambda: self._begin(step))
        if cause:
            self.failure = cause
            self._report(cause)
            return
        folder = self.store.checkpoints / name
        linked = self._frozen if self._frozen and self._link_frozen(folder) else []
        arrays, small_leaves = self._snapshots.take(state, leave_out=linked)
        manifest = {
            "format": FORMAT,
            "written_by": __version__,
            "milestone": self.program.config.checkpoint.is_milestone(step),
            **contents,
            "small_leaves": small_leaves,
            "arrays": [*arrays, *linked],
            "frozen": self._frozen,
            "adapter_sums": sums_of({key: arrays[key] for key in self._adapters}, self.team),
        }
        self._error = None
        barrier = f"jaxtrain_checkpoint_{next(_barrier_numbers)}"
        self._thread = threading.Thread(target=self._write, args=(folder, arrays, manifest, barrier), name="save")
        self._thread.start()

    def wait(self) -> None:
        """Returns when no save is under way and all processes know how the last one ended."""
        if self._thread is None:
            return
        self.join()
        errors = self.team.gather(self._error)
        failed_peers = [f"rank {rank}: {error}" for rank, error in enumerate(errors) if rank and error]
        self.failure = failed_peers[0] if failed_peers else errors[0]
        if failed_peers:
            self.notify(f"warning: the save of step {self._step} failed on {failed_peers[0]}.")
        if not self.failure:
            self.saved_step = self._step

    def join(self) -> None:
        """Waits for this process's writing, without calling on the others."""
        if self._thread:
            self._thread.join()
            self._thread = None

    def _report(self, cause: str) -> None:
        kept = f"That of step {self.saved_step} is kept" if self.saved_step else "The run has no checkpoint yet"
        self.notify(f"warning: saving the checkpoint of step {self._step} failed: {cause}. {kept}.")

    def _begin(self, step: int) -> list[str | None]:
        """The name of the unfinished folder, or else the reason that there is none."""
        try:
            self.destination.confirm()
            folders.remove_unfinished(self.store)
            return [self.store.checkpoints.begin(folders.free_name(self.store, step)).name, None]
        except Displaced as error:
            raise InputError(f"{error}, so this one stops. To run both, {self.store.elsewhere}.") from None
        except FAILURES as error:
            return [None, str(error).rstrip(".")]

    def _link_frozen(self, folder: Place) -> bool:
        """Gives the new checkpoint the last one's files of frozen weights, if the processes find them still whole."""
        if not (files := self.team.on_first(lambda: self._link(folder))):
            return False
        damage = None
        try:
            verify_files(folder, folders.share_of(files, self.team))
        except DamagedCheckpoint as error:
            damage = str(error)
        if damage := self.team.first_problem(damage):
            if self._linkable:
                self.notify(f"warning: in {self._linkable[0]}, {damage}. The frozen weights are written anew.")
                (folder / folders.FROZEN).remove()
            self._linkable = None
            self.team.gather(None)  # No process writes there before the links are gone.
        return not damage

    def _link(self, folder: Place) -> Checksums | None:
        """Each checkpoint stays whole if the other is deleted."""
        if self._linkable and not self._linkable[0].link(folder, self._linkable[1]):
            self._linkable = None
        return self._linkable[1] if self._linkable else None

    def _write(self, folder: Place, arrays: dict[str, HostShards], manifest: dict[str, Any], barrier: str) -> None:
        self._attempt(lambda: self._write_shards(folder, arrays))
        self._attempt(lambda: _orbax().meet(barrier))
        if self.team.rank:
            return
        if not self._error:
            self._attempt(lambda: self._complete(folder, manifest))
        if self._error:
            self._report(self._error)
            with contextlib.suppress(*FAILURES):
                folders.remove_unfinished(self.store)
                if isinstance(home := self.store.home, Path) and not (home / LOCK).exists():
                    # The folder was moved, and writing the shards has made its old path again.
                    for made in dict.fromkeys([folder.parent, home]):
                        Path(str(made)).rmdir()

    def _complete(self, folder: Place, manifest: dict[str, Any]) -> None:
        self.destination.confirm()
        copy_to_store(self.destination.folder, self.store)  # First, so that no checkpoint is ahead of the metrics.
        finished = self._commit(folder, manifest)
        read_manifest(finished)  # Older checkpoints are deleted only once this one reads back.
        announce_save(self._step)
        try:
            write_record(self.destination.folder, self.store, self._step)
            branching.discard_parent(self.store)
            folders.prune(self.store, finished, self.program.config.checkpoint)
        except FAILURES as error:
            self.notify(f"warning: step {self._step} is saved, but older checkpoints could not be deleted: {error}.")

    def _attempt(self, work: Callable[[], Any]) -> None:
        try:
            work()
        except Exception as error:  # Orbax raises bare ones, and this process must still meet the others.
            self._error = self._error or cause_of(error)

    def _write_shards(self, folder: Place, arrays: dict[str, HostShards]) -> None:
        for key, array in arrays.items():
            # The extremes are NaN if any value is, and finding them allocates nothing.
            if not all(np.isfinite([values.min(), values.max()]).all() for _, values in array.shards):
                raise ValueError(f"{key} is no longer finite")
        frozen = {key: array for key, array in arrays.items() if key in self._frozen}
        parts = {folders.ARRAYS: {key: arrays[key] for key in arrays if key not in frozen}}
        receipt: Checksums = {}
        for part, its_arrays in (parts | {folders.FROZEN: frozen} if frozen else parts).items():
            _orbax().write_shards(folder / part, its_arrays)
            # Each host reads back its own files. On a disk they are still in its page cache.
            own = f"{part}/{_orbax().own_part(self.team.rank)}"
            receipt |= checksums(folder, [f"{own}/{name}" for name in (folder / own).files()])
            _orbax().check_shards(folder / part)
        (folder / f"receipt_{self.team.rank}").put(json.dumps(receipt).encode())

    def _commit(self, folder: Place, manifest: dict[str, Any]) -> Place:
        files = self._collect_receipts(folder)
        frozen = manifest.get("frozen", [])
        _orbax().join_shards(folder / folders.ARRAYS, [key for key in manifest["arrays"] if key not in frozen])
        if self._linkable:
            files |= self._linkable[1]
        elif frozen:
            _orbax().join_shards(folder / folders.FROZEN, frozen)
        files |= self._write_tokenizer(folder)
        present = folder.files()
        if lost := files.keys() - set(present):
            raise OSError(f"{min(lost)} was lost after it was written")
        files |= checksums(folder, [name for name in present if name not in files])
        finished = folder.finish(encode_manifest(manifest | {"files": files}))
        if frozen:
            self._linkable = finished, {name: it for name, it in files.items() if name.startswith(f"{folders.FROZEN}/")}
        return finished

    def _collect_receipts(self, folder: Place) -> Checksums:
        def collect(rank: int) -> Checksums:
            try:
                content = read(receipt := folder / f"receipt_{rank}", MAX_BYTES)
            except FileNotFoundError:
                raise OSError(f"rank {rank} did not write its shards") from None
            receipt.remove()
            return json.loads(content)

        with ThreadPoolExecutor(16) as pool:
            return {name: it for receipt in pool.map(collect, range(self.team.size)) for name, it in receipt.items()}

    def _write_tokenizer(self, folder: Place) -> Checksums:
        files = {f"{folders.TOKENIZER}/{name}": content for name, content in self._tokenizer_files.items()}
        for name, content in files.items():
            (folder / name).put(content)
        return {name: [len(content), zlib.crc32(content)] for name, content in files.items()}
