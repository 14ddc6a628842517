"""Before a run starts: whether each file that it may write is absent, its own, its own but damaged, or another's."""

import json
from pathlib import Path

from jaxtrain.checkpoints.store import CHECKPOINTS, STEP
from jaxtrain.errors import InputError
from jaxtrain.files.place import Place
from jaxtrain.files.storage import lease
from jaxtrain.files.storage.folder import LOCK
from jaxtrain.files.writing.replacing import NotOurs, sample_of, starting, unused_name
from jaxtrain.files.writing.run_files import CONFIG, MARKS, METRICS, RECORD, TIMELINE, WANDB_ID
from jaxtrain.text import Notify

_FOLDERS = (CHECKPOINTS, "tensorboard", WANDB_ID.partition("/")[0])
_LEASE = starting(rb'\{"format": \d+, "token":')
_LONGEST_DAMAGED_BYTES = 1 << 16


def check_is_free(home: Place, key: str) -> None:
    """Refuses a run's folder or store that holds another's file under a name that a run uses. It changes nothing."""
    try:
        samples = _samples(home)
        holds_a_run = _holds_a_run(home, samples)
    except OSError as error:
        raise InputError(f"{key} {home} cannot be a run's folder: {error.strerror}. Give another.") from None
    for name, sample in samples.items():
        # By itself, a config may be a copy that the user has edited, and an empty file may be anyone's.
        is_own = MARKS[name](sample) and (holds_a_run or (name != CONFIG and sample))
        if not is_own and not (holds_a_run and _is_damaged(name, sample)):
            raise NotOurs(home / name, key)
    if isinstance(home, Path):
        for folder in (home / name for name in _FOLDERS):
            if folder.is_file():
                raise NotOurs(folder, key)
    elif (terms := sample_of(home / lease.FILE_NAME)) and not (_LEASE(terms) or _is_damaged(lease.FILE_NAME, terms)):
        raise NotOurs(home / lease.FILE_NAME, key)


def set_damaged_aside(home: Place, notify: Notify) -> None:
    """Frees the names of damaged records, which the run writes anew. Call it once the folder is this run's."""
    for name, sample in _samples(home).items():
        if not MARKS[name](sample) and _is_damaged(name, sample):
            kept = keep_copy(home, f"{name}.damaged", sample)
            (home / name).remove()
            notify(f"warning: {home / name} is damaged, so it is begun again. What it held is in {kept}.")


def keep_copy(home: Place, name: str, content: bytes) -> str:
    """Writes a new file, and returns its name: `name`, with a number if that is taken."""
    (home / (name := unused_name(home, name))).put(content)
    return name


def _samples(home: Place) -> dict[str, bytes]:
    return {name: sample for name in MARKS if (sample := sample_of(home / name)) is not None}


def _holds_a_run(home: Place, samples: dict[str, bytes]) -> bool:
    own = {name for name, sample in samples.items() if sample and MARKS[name](sample)}
    if own & {RECORD, METRICS, TIMELINE}:
        return True
    was_held = (home / LOCK).exists() or (home / lease.FILE_NAME).exists()
    return CONFIG in own and bool(was_held or (home / CHECKPOINTS).entries(STEP))


def _is_damaged(name: str, sample: bytes) -> bool:
    """Blank, as after a power cut, or JSON that breaks off. Another program's JSON is whole."""
    if not sample.strip(b"\0"):
        return True
    if not (name.endswith(".json") and sample.startswith(b"{") and len(sample) < _LONGEST_DAMAGED_BYTES):
        return False
    try:
        json.JSONDecoder().raw_decode(sample.decode())
    except (ValueError, RecursionError):
        return True
    return False
