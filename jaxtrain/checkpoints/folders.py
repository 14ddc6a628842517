"""The checkpoints in a store: their names, finding a whole one, and deleting old ones. No JAX here."""

import contextlib
import dataclasses
import functools
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.manifest import Checksums, DamagedCheckpoint, read_manifest, verify_files
from jaxtrain.checkpoints.store import STEP, Store, find_store
from jaxtrain.config import Config, read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.families.registry import find_family
from jaxtrain.files.paths import expand_home, is_url
from jaxtrain.files.place import MANIFEST, RETIRED, Place, read
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.folder import UNFINISHED
from jaxtrain.files.writing.replacing import DRAFT
from jaxtrain.job.team import ALONE, Team
from jaxtrain.settings.checkpoint import CheckpointConfig
from jaxtrain.settings.data import BYTES, SYNTHETIC
from jaxtrain.text import Notify

ARRAYS = "state"
FROZEN = "frozen"
TOKENIZER = "tokenizer"
PARTS = (ARRAYS, FROZEN, TOKENIZER)
# Left in a checkpoint that failed its check, so that it neither counts towards `keep` nor is deleted.
DAMAGE_NOTE = "damaged.txt"

_NAME = re.compile(rf"{STEP}([0-9]+)(?:\.([0-9]+))?")
_OWN_NAME = re.compile(rf"{STEP}[0-9]{{8,}}(\.[0-9]+)?({re.escape(UNFINISHED)})?")
_OWN_FILE = re.compile(rf"({'|'.join(PARTS)})/.+|({MANIFEST}|receipt_[0-9]+)({UNFINISHED})?|{DRAFT}\w+")
_DAMAGE_TEXT = b"This checkpoint failed its check. jaxtrain will never delete it.\n"
_BYTE_VOCAB = 257


class OnlyOlder(InputError):
    """The newest checkpoint is damaged, and an earlier step is whole."""

    def __init__(self, damage: str, step: int) -> None:
        super().__init__(f"{damage} That of step {step} is whole: --step {step} would work.")
        self.damage, self.step = damage, step


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder and its manifest."""

    store: Store
    folder: Place
    manifest: dict[str, Any]
    unchecked: set[str] = dataclasses.field(default_factory=set)
    """The parts whose files have not been compared with their checksums."""

    def part(self, name: str) -> Place:
        """One of `PARTS`, checked now if it has not been."""
        if name in self.unchecked:
            files = {file: it for file, it in self.manifest["files"].items() if _part_of(file) == name}
            try:
                verify_files(self.folder, files)
            except DamagedCheckpoint as damage:
                raise InputError(f"the checkpoint {self.folder} is damaged: {damage}. Use another step.") from None
            self.unchecked.discard(name)
        return self.folder / name

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]

    @functools.cached_property
    def config(self) -> Config:
        saved = self.manifest["config"]
        if self.manifest.get("own_family") and (family := find_family(saved["model"]["family"])).is_built_in:
            raise InputError(
                f"{self.folder} was trained with a family of your own called {family.name}, not with the built-in "
                "one. Add --import with its file."
            )
        return read_saved_config(saved)

    @property
    def own_code(self) -> dict[str, Any]:
        """See `StepProgram.own_code`. A run of format 1 could have none."""
        return self.manifest.get("own_code", {})

    @functools.cached_property
    def tokenizer_spec(self) -> str:
        return str(self.part(TOKENIZER).on_disk()) if self.manifest["tokenizer"]["stored"] else BYTES

    def choose_tokenizer(self, given: str | None, notify: Notify) -> str:
        """A run on ready-made ids may never have been told which tokenizer made them."""
        vocab, record = self.config.model.vocab, self.manifest["tokenizer"]
        if not (given or self.config.data.tokenizer or record["stored"] or record.get("fits")):
            is_real = any(source.path != SYNTHETIC for source in self.config.data.train_sources)
            # Earlier releases kept no record of whether the ids were bytes.
            if "fits" in record or (is_real and vocab != _BYTE_VOCAB and not self.config.model.defaults_to_bytes):
                verb = "are not" if "fits" in record else "may not be"
                raise InputError(
                    f"{self.folder} was trained on ready-made ids that {verb} "
                    "bytes, and named no tokenizer. Name the one that made them with --tokenizer. If there is none, "
                    "--tokenizer bytes would work."
                )
            if vocab != _BYTE_VOCAB:
                notify(f"The run named no tokenizer, so bytes is used, with model.vocab={vocab}.")
        return given or self.tokenizer_spec


def _order(folder: Place) -> tuple[int, int]:
    match = _NAME.fullmatch(folder.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def step_of(folder: Place) -> int:
    return _order(folder)[0]


def list_checkpoints(run: Store | str | Path) -> list[Place]:
    """Whole or not, the newest first."""
    place = (run if isinstance(run, Store) else find_store(place_of(run))).checkpoints
    found = [place / name for name, finished in place.entries(STEP).items() if finished and _NAME.fullmatch(name)]
    return sorted(found, key=_order, reverse=True)


def free_name(store: Store, step: int) -> str:
    """A damaged checkpoint keeps its name, so a second one of the same step gets a suffix."""
    name = f"{STEP}{step:08d}"
    names = (other.removesuffix(UNFINISHED) for other in store.checkpoints.entries(name))
    orders = [_order(store.checkpoints / other) for other in names if _NAME.fullmatch(other)]
    taken = [suffix for its_step, suffix in orders if its_step == step]
    return name + (f".{max(taken) + 1}" if taken else "")


def open_checkpoint(store: Store, folder: Place, team: Team = ALONE, unchecked: Collection[str] = ()) -> Checkpoint:
    """Checks all files outside the `unchecked` parts. Raises `DamagedCheckpoint` on all processes, or on none."""
    problem = None
    try:
        checkpoint = Checkpoint(store, folder, read_manifest(folder), set(unchecked))
        files = {name: it for name, it in checkpoint.manifest["files"].items() if _part_of(name) not in unchecked}
        verify_files(folder, share_of(files, team))
    except DamagedCheckpoint as damage:
        problem = str(damage)
    if problem := team.first_problem(problem):
        raise DamagedCheckpoint(problem)
    return checkpoint


def find_checkpoint(
    run: Store | Place | str | Path,
    step: int | None = None,
    *,
    notify: Notify,
    team: Team = ALONE,
    verify: bool = True,
    unchecked: Collection[str] = (),
    fall_back: bool = False,
) -> Checkpoint:
    """The newest checkpoint of a run, or that of `step`. Without `verify`, only its manifest is checked.

    An older step stands in for a damaged one only with `fall_back`, or where the run itself has gone back to it.
    """

    def look() -> list[Any]:
        store, wanted = (run, step) if isinstance(run, Store) else _locate(run, step)
        return [str(store.home), store.is_run_folder, wanted, _candidates(store, wanted)]

    home, is_run_folder, step, names = team.on_first(look)
    store = Store(place_of(home), is_run_folder)
    problems: dict[Place, str] = {}
    for folder in (store.checkpoints / name for name in names):
        try:
            checkpoint = open_checkpoint(store, folder, team, unchecked if verify else PARTS)
        except DamagedCheckpoint as damage:
            problems[folder] = f"the checkpoint {folder} is damaged: {damage}."
            continue
        for passed, line in problems.items():
            if not (fall_back or step_of(passed) == checkpoint.step or team.on_first((passed / DAMAGE_NOTE).exists)):
                raise OnlyOlder(line + _adapter_advice(store, line), checkpoint.step)
        for line in problems.values():
            notify(f"warning: {line} Falling back to step {checkpoint.step}; nothing was deleted.")
        return checkpoint if verify else dataclasses.replace(checkpoint, unchecked=set())
    lines = "".join(f"\n  {line}" for line in problems.values())
    raise InputError(
        f"{home} has no whole checkpoint{'' if step is None else f' of step {step}'}. Nothing was deleted.{lines}\n"
        f"Copy the folder again if it is a copy, or {'start afresh elsewhere' if step is None else 'use another step'}."
        + _adapter_advice(store, lines)
    )


def _adapter_advice(store: Store, damage: str) -> str:
    return (
        f" LoRA's adapters do not need the frozen weights: `jaxtrain convert {shlex.quote(str(store.home))} --adapter "
        "--out DIR` exports them, and lora.init_from=DIR trains them further."
    ) * (f"is damaged: {FROZEN}/" in damage)


def _part_of(file: str) -> str:
    return file.partition("/")[0]


def _locate(run: Place | str | Path, step: int | None) -> tuple[Store, int | None]:
    """`run` may also name one checkpoint."""
    place = place_of(run)
    spellings = [(place.parent, place.name)]
    if not is_url(str(run)):
        # A checkpoint that is itself a link to another disk is known only by the path that was given.
        given = expand_home(str(run)).absolute()
        spellings.insert(0, (place_of(given.parent.parent) / given.parent.name, given.name))
    for parent, name in spellings:
        if _NAME.fullmatch(name) and step in (None, named := step_of(parent / name)) and not _is_a_run(place):
            return find_store(parent), named
    return find_store(place), step


def _is_a_run(place: Place) -> bool:
    """A run may well be called after the step that it branched from."""
    return bool(list_checkpoints(find_store(place)))


def _candidates(store: Store, step: int | None) -> list[str]:
    folders, run = list_checkpoints(store), store.home
    if not folders:
        cause = "is not a folder" if isinstance(run, Path) and not run.is_dir() else "has no checkpoint"
        raise InputError(
            f"{run} {cause}. Give the --out folder or the checkpoint.store of a run that has saved "
            "(checkpoint.every above 0)."
        )
    if step is not None and step not in map(step_of, folders):
        steps = ", ".join(map(str, sorted({step_of(folder) for folder in folders})))
        raise InputError(f"{run} has no checkpoint of step {step}. It has those of steps {steps}.")
    return [folder.name for folder in folders if step in (None, step_of(folder))]


def share_of(files: Checksums, team: Team) -> Checksums:
    """The files that this process checks."""
    by_size = sorted(files, key=lambda name: (-files[name][0], name))
    return {name: files[name] for name in by_size[team.rank :: team.size]}


def note_damage(whole: Checkpoint) -> None:
    """Marks the checkpoints that a resume passed over on its way to `whole`."""
    with contextlib.suppress(OSError):
        if read(whole.folder / DAMAGE_NOTE, len(_DAMAGE_TEXT)) == _DAMAGE_TEXT:
            (whole.folder / DAMAGE_NOTE).remove()  # It has been mended since.
    for folder in list_checkpoints(whole.store):
        if _order(folder) > _order(whole.folder) and not (folder / DAMAGE_NOTE).exists():
            with contextlib.suppress(OSError):
                if any(map(_OWN_FILE.fullmatch, folder.files())):
                    (folder / DAMAGE_NOTE).put(_DAMAGE_TEXT)


def sound_manifest(folder: Place) -> dict[str, Any] | None:
    """None unless the checkpoint counts towards `keep`. One that is a link was put there by the user."""
    with contextlib.suppress(DamagedCheckpoint, InputError):
        manifest = read_manifest(folder)
        if not (folder / DAMAGE_NOTE).exists() and not (isinstance(folder, Path) and folder.is_symlink()):
            return manifest
    return None


def prune(store: Store, newest: Place, settings: CheckpointConfig) -> None:
    """Deletes what is older than the last `keep`, except milestones, whatever may be damaged, and others' files."""
    kept = 0
    for folder in list_checkpoints(store):
        if _order(folder) > _order(newest) or (kept >= settings.keep and settings.is_milestone(step_of(folder))):
            continue
        if manifest := sound_manifest(folder):
            kept += 1
            if kept > settings.keep and not manifest["milestone"]:
                _retire(folder, {*manifest["files"], MANIFEST})
    remove_unfinished(store)


def _retire(folder: Place, own_files: set[str]) -> None:
    """Makes it unfinished. If others have put files in it, such as scores, those stay where they are."""
    if is_shared := bool(set(folder.files()) - own_files):
        (folder / RETIRED).put(b"checkpoint.keep has deleted this checkpoint, but not the files of other programs.\n")
    folder.withdraw()
    for name in own_files if is_shared else ():
        (folder / name).remove()


def holds_only_ours(entry: Place) -> bool:
    """For one that has no manifest to say so."""
    files = entry.files()
    is_folder = entry.is_dir() and not entry.is_symlink() if isinstance(entry, Path) else bool(files)
    return is_folder and all(map(_OWN_FILE.fullmatch, files))


def remove_unfinished(store: Store) -> None:
    """One that has a checkpoint's very name, as in a bucket, stays until a later one is finished.

    So that name is not used again, and a late write by a process that was thought dead lands in no checkpoint.
    """
    place = store.checkpoints
    entries = place.entries(STEP)
    orders = {name: _order(place / name) for name in entries if _NAME.fullmatch(name)}
    newest = max((order for name, order in orders.items() if entries[name]), default=(0, 0))
    for name, finished in entries.items():
        is_over = not finished and _OWN_NAME.fullmatch(name) and (name not in orders or orders[name] < newest)
        if is_over and holds_only_ours(entry := place / name):
            entry.remove()
