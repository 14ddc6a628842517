"""A run's folder and its store: keeping a second run out, `config.yaml`, and the copies that the store keeps."""

import contextlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from jaxtrain.checkpoints.folders import list_checkpoints
from jaxtrain.checkpoints.store import CHECKPOINTS, RECORD, STEP, Store, find_store, read_record
from jaxtrain.config import Config, to_yaml
from jaxtrain.errors import InputError
from jaxtrain.job.team import PATIENCE_S, Team
from jaxtrain.locks import Busy
from jaxtrain.storage.folder import Folder
from jaxtrain.storage.place import Confirm, Holder, Place

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
# With the checkpoints, these are all that a run needs in order to go on in an empty folder.
COPIED = (
    CONFIG,
    METRICS,
    "summary.json",
    "timeline.json",
    "branch.json",
    "kernels.json",
    "layouts.json",
    "reference-v1.npz",
    "wandb/run_id",
)


def claim(folder: Path, team: Team) -> AbstractContextManager[Confirm]:
    """Holds the run's folder for this job."""
    return _claim(folder, "--out", Folder(folder).hold, team)


def claim_store(store: Store, holder: Holder, team: Team) -> AbstractContextManager[Confirm]:
    if store.is_run_folder:
        return contextlib.nullcontext(lambda: None)
    if store.home == holder.folder:
        raise InputError(f"checkpoint.store={store.home} is the run's own folder. checkpoint.store=null saves there.")
    team.on_first(lambda: check_is_ours(store.home, "checkpoint.store"))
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
        key = "--out" if store.is_run_folder else "checkpoint.store"
        raise InputError(
            f"for {team.name(blind)}, {store.home} is not the folder that rank 0 sees. Put {key} on a shared file "
            "system, or set checkpoint.store to an s3:// or gs:// URL."
        )


def check_is_ours(home: Place, key: str = "--out") -> None:
    """A `config.yaml` that the user wrote must not be overwritten by the resolved one."""
    file = home / CONFIG
    if file.exists() and not (home / RECORD).exists() and not (home / CHECKPOINTS).exists():
        with contextlib.suppress(IsADirectoryError, PermissionError):
            if re.match(rb"version: [123]\nmesh:", next(file.blocks(), b"")):
                return
        raise InputError(f"{file} was not written by a run, and would be overwritten. Give {key} a new folder.")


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
    _write(folder / CONFIG, to_yaml(config).encode())


def copy_to_store(folder: Path, store: Store) -> None:
    for name in () if store.is_run_folder else COPIED:
        if (folder / name).exists():
            (store.home / name).put((folder / name).read_bytes())
        else:
            (store.home / name).remove()


def bring_back(folder: Path, store: Store) -> None:
    """The folder's files stay only if its metrics go on from the store's. The run may have been on another host."""
    copies = {}
    for name in () if store.is_run_folder else COPIED:
        with contextlib.suppress(FileNotFoundError):
            copies[name] = b"".join((store.home / name).blocks())
    metrics = folder / METRICS
    is_current = METRICS not in copies or (metrics.exists() and metrics.read_bytes().startswith(copies[METRICS]))
    for name, copy in copies.items():
        if not (is_current and (folder / name).exists()):
            _write(folder / name, copy)


def _write(path: Path, content: bytes) -> None:
    try:
        Folder(path).put(content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Make room, or give another --out.") from None
