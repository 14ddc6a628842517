"""A run's folder and its store: keeping a second run out, `config.yaml`, and the copies that the store keeps."""

import contextlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from jaxtrain.checkpoints import ownership
from jaxtrain.checkpoints.folders import list_checkpoints
from jaxtrain.checkpoints.store import CHECKPOINTS, STEP, Store, find_store, read_record
from jaxtrain.config import Config, to_yaml
from jaxtrain.errors import InputError
from jaxtrain.files.locks import Busy
from jaxtrain.files.place import Confirm, Holder, Place
from jaxtrain.files.storage.folder import Folder
from jaxtrain.files.writing import run_files
from jaxtrain.files.writing.replacing import sample_of, unused_name
from jaxtrain.files.writing.run_files import BRANCH, CONFIG, COPIED, METRICS, RECORD, SUMMARY, TIMELINE
from jaxtrain.job.team import PATIENCE_S, Team

EARLIER_RUN = "earlier-run"


def claim(folder: Path, team: Team) -> AbstractContextManager[Confirm]:
    """Holds the run's folder for this job."""
    team.on_first(lambda: ownership.check_is_free(Folder(folder), "--out"))
    return _claim(folder, "--out", Folder(folder).hold, team)


def claim_store(store: Store, holder: Holder, team: Team) -> AbstractContextManager[Confirm]:
    if store.home == holder.folder:
        raise InputError(f"checkpoint.store={store.home} is the run's own folder. checkpoint.store=null saves there.")
    team.on_first(lambda: ownership.check_is_free(store.home, "checkpoint.store"))
    team.on_first(lambda: _check_is_no_run_folder(store.home))
    return _claim(store.home, "checkpoint.store", lambda: store.home.hold(holder), team)


@contextlib.contextmanager
def _claim(
    place: Place | Path, key: str, hold: Callable[[], AbstractContextManager[Confirm]], team: Team
) -> Iterator[Confirm]:
    """Only process 0 holds anything, and only it may confirm that."""
    confirms: list[Confirm] = []

    def acquire() -> None:
        try:
            confirms.append(held.enter_context(hold()))
        except Busy:
            raise InputError(f"{place} is in use by another run. Stop that one, or give another {key}.") from None
        except OSError as error:
            raise InputError(f"{key} {place} cannot be a run's folder: {error.strerror}. Give another.") from None

    with contextlib.ExitStack() as held:
        team.on_first(acquire)
        yield lambda: confirms[0]()


def check_shared(store: Store, team: Team) -> None:
    """Finds out now, and not at the first save, whether each process sees a folder of its own."""
    if isinstance(store.home, Path) and (blind := team.blind_to(store.home, PATIENCE_S)):
        raise InputError(
            f"for {team.name(blind)}, {store.home} is not the folder that rank 0 sees. Put {store.key} on a shared "
            "file system, or set checkpoint.store to an s3:// or gs:// URL."
        )


def _check_is_no_run_folder(home: Place) -> None:
    if (home / CHECKPOINTS).entries(STEP) or ((record := read_record(home)) and record.store):
        raise InputError(
            f"checkpoint.store={home} is another run's folder, whose metrics would be overwritten. Give a new place; "
            f"checkpoint.load={home} would start from its weights."
        )


def store_to_resume_from(folder: Path, store: Store) -> Store:
    """The run's store, unless `checkpoint.store` has changed and nothing has been saved in the new one yet."""
    earlier, record = find_store(Folder(folder)), read_record(Folder(folder))
    if earlier == store:
        return store
    if not list_checkpoints(store):
        return earlier if record or list_checkpoints(earlier) else store
    if record:
        raise InputError(
            f"{folder} saved step {record.step} in {earlier.checkpoints}, and {store.checkpoints} holds checkpoints "
            f"too. checkpoint.store={'null' if earlier.is_run_folder else earlier.home} goes on from the former. "
            f"If the latter are this run's, delete {folder / RECORD} to go on from them."
        )
    return store


def write_config(folder: Path, config: Config) -> None:
    """A comment shows that the user has edited the one that is there, so that is kept beside the new one."""
    with _changing(folder):
        if re.search(rb"(^|\s)#", before := sample_of(folder / CONFIG) or b"") and before != _as_yaml(config):
            ownership.keep_copy(Folder(folder), f"{CONFIG}.edited", before)
        run_files.write(folder, CONFIG, _as_yaml(config))


def _as_yaml(config: Config) -> bytes:
    return to_yaml(config).encode()


def keep_earlier_run(folder: Path, config: Config) -> Path | None:
    """Moves the records of a run that has no checkpoint out of a new run's way, unless that only repeats it."""
    is_repeated = not (folder / SUMMARY).exists() and sample_of(folder / CONFIG) == _as_yaml(config)
    return None if is_repeated else _move_records_aside(folder)


def _move_records_aside(folder: Path) -> Path | None:
    if not (sample_of(folder / METRICS) or sample_of(folder / SUMMARY)):
        return None
    with _changing(folder):
        (kept := folder / unused_name(folder, EARLIER_RUN)).mkdir()
        for name in (CONFIG, TIMELINE, BRANCH):  # The next run reads these before it replaces them.
            if (folder / name).exists():
                run_files.write(kept, name, (folder / name).read_bytes())
        for name in (METRICS, SUMMARY):
            with contextlib.suppress(FileNotFoundError):
                (folder / name).rename(kept / name)
    return kept


def copy_to_store(folder: Path, store: Store) -> None:
    for name, mark in () if store.is_run_folder else COPIED.items():
        if (sample := sample_of(folder / name)) is not None and mark(sample):
            run_files.write(store.home, name, (folder / name).read_bytes())
        else:
            run_files.remove(store.home, name)


def bring_back(folder: Path, store: Store) -> None:
    """The folder's files stay only if its metrics go on from the store's. The run may have been on another host."""
    copies = {}
    for name in () if store.is_run_folder else COPIED:
        with contextlib.suppress(FileNotFoundError):
            copies[name] = b"".join((store.home / name).blocks())
    own = (folder / METRICS).read_bytes() if METRICS in copies and (folder / METRICS).exists() else b""
    is_current = METRICS not in copies or own.startswith(copies[METRICS])
    if not is_current and not copies[METRICS].startswith(own):
        _move_records_aside(folder)
    with _changing(folder):
        for name, copy in copies.items():
            if not (is_current and (folder / name).exists()) and COPIED[name](copy):
                run_files.write(folder, name, copy)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Make room, or give another --out.") from None
