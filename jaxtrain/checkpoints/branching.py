"""The checkpoint that a branch starts from. Until the branch has saved, every start of it takes the same one.

The parent may train on meanwhile, and delete that checkpoint, so the branch keeps it: as hard links, or else as a copy.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints import folders, lineage
from jaxtrain.checkpoints.folders import Checkpoint, OnlyOlder
from jaxtrain.checkpoints.manifest import THREADS, DamagedCheckpoint, encode_manifest, verify_files
from jaxtrain.checkpoints.store import Store, find_store
from jaxtrain.errors import InputError
from jaxtrain.files.place import Place, cause_of
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.folder import UNFINISHED
from jaxtrain.files.writing.replacing import in_own_folder, replacing, sample_of
from jaxtrain.files.writing.run_files import SUMMARY
from jaxtrain.job.team import Team
from jaxtrain.settings.checkpoint import CheckpointConfig
from jaxtrain.text import Notify

KEPT = "branched_from"


@dataclasses.dataclass(frozen=True)
class Branch:
    """Every process must make the same calls."""

    folder: Path
    store: Store
    settings: CheckpointConfig
    team: Team

    def find_parent(self, notify: Notify, *, verify: bool = True) -> Checkpoint:
        """The checkpoint to start from. Looking for it writes nothing."""
        parent, step = self.settings.load_from()
        if (first := self.team.on_first(self._step_of_first_start)) is not None:
            with contextlib.suppress(DamagedCheckpoint):
                kept = folders.open_checkpoint(find_store(parent), self.store.checkpoints / KEPT, self.team)
                if kept.step == first:
                    return kept
        run = lineage.named_by(str(self.settings.load))[0]
        try:
            return folders.find_checkpoint(
                parent, step if first is None else first, notify=notify, team=self.team, verify=verify
            )
        except OnlyOlder as error:
            raise InputError(
                f"checkpoint.load: {error.damage} checkpoint.load={run}@{error.step} would work."
            ) from None
        except InputError as error:
            began = f" This branch began at step {first}; to begin at another, {self.store.elsewhere}."
            raise InputError(f"checkpoint.load: {error}{'' if first is None else began}") from None

    def _step_of_first_start(self) -> int | None:
        """None if the folder holds no unfinished branch of this parent."""
        if b'"status": "finished"' in (sample_of(self.folder / SUMMARY) or b""):
            return None
        found = lineage.read_lineage(self.store.home) or lineage.read_lineage(place_of(self.folder))
        return found.step if found and found.is_named_by(str(self.settings.load), self.folder) else None

    def begin_at(self, parent: Checkpoint | None) -> Checkpoint | None:
        """Records the parent, if the run has one, and returns the checkpoint to load: the kept one, if it is kept."""
        place = self.store.checkpoints

        def record() -> None:
            if not parent or parent.folder != place / KEPT:
                discard_parent(self.store)  # First, so that the record never names another's weights.
            copy = None if self.store.is_run_folder or not self.settings.saves else self.store.home
            lineage.record_branch(self.folder, self.settings.load, parent.step if parent else None, copy)

        self.team.on_first(lambda: self._changing(record))
        if not parent or not self.settings.saves or parent.folder == place / KEPT:
            return parent
        name, is_linked = self.team.on_first(lambda: self._changing(lambda: self._link(parent)))
        if name is None:
            return parent
        if not is_linked:
            self.team.agree(lambda: self._changing(lambda: self._copy(parent, place / name)))
        manifest = encode_manifest({key: value for key, value in parent.manifest.items() if key != "crc32"})
        self.team.on_first(lambda: self._changing(lambda: (place / name).finish(manifest).name))
        return dataclasses.replace(parent, folder=place / KEPT)

    def _link(self, parent: Checkpoint) -> tuple[str | None, bool]:
        """The name of the unfinished entry, and whether it has its files already. A milestone needs no copy."""
        if self.store.checkpoints.entries(KEPT).keys() & {KEPT, KEPT + UNFINISHED}:
            raise FileExistsError(f"{KEPT} there was not written by jaxtrain")
        draft = self.store.checkpoints.begin(KEPT)
        is_linked = parent.folder.link(draft, parent.manifest["files"])
        if not is_linked and parent.manifest["milestone"]:
            draft.remove()
            return None, False
        return draft.name, is_linked

    def _copy(self, parent: Checkpoint, draft: Place) -> None:
        def copy(name: str) -> None:
            source, target = parent.folder / name, draft / name
            if not isinstance(target, Path):
                return target.put(b"".join(source.blocks()))
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target, in_own_folder) as file:
                return file.writelines(source.blocks())

        share = folders.share_of(parent.manifest["files"], self.team)
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(copy, share))
        verify_files(draft, share)

    def _changing(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (OSError, DamagedCheckpoint) as error:
            raise InputError(
                f"the checkpoint that this branch starts from cannot be kept in {self.store.checkpoints}: "
                f"{cause_of(error)}. Mend that, or {self.store.elsewhere}."
            ) from None


def discard_parent(store: Store) -> None:
    """Once the branch has a checkpoint of its own, or starts from another."""
    for name in store.checkpoints.entries(KEPT).keys() & {KEPT, KEPT + UNFINISHED}:
        if folders.holds_only_ours(entry := store.checkpoints / name):
            if name == KEPT:
                entry.withdraw()
            (store.checkpoints / (KEPT + UNFINISHED) if isinstance(entry, Path) else entry).remove()
