"""Replaces a finished store by one made beside it, so that one of the two is whole at every moment.

The new store is made in a hidden folder inside the old. Renaming that folder to `SUCCESSOR` is the moment of change:
readers then open it in the old one's place, while its files are linked into that place.
"""

import contextlib
import os
import shutil
from pathlib import Path

from jaxtrain.data.raw.files import MANIFEST, SUCCESSOR
from jaxtrain.data.store.token_store import ENDS, OWN_FILES, TOKENIZER, is_manifest, read_manifest
from jaxtrain.errors import InputError
from jaxtrain.files.writing.replacing import DRAFT, NotOurs, flush, sample_of

UNDER_WAY = ".jaxtrain-next"


def check_is_a_store(folder: Path) -> None:
    """Raises unless the folder is new, or empty but for hidden files, or holds a store, which may be damaged."""
    if not folder.exists():
        return
    if folder.is_dir() and (sample := sample_of(folder / MANIFEST)) is not None:
        if is_manifest(sample) or (folder / ENDS).exists():
            return
        raise NotOurs(folder / MANIFEST)
    if not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} exists and is not a token store. Give --out a new or empty folder.")


def remove_tokenizer(folder: Path) -> None:
    """Whatever an unfinished store has written of it."""
    for name in _own_files(folder) if (folder / MANIFEST).exists() else ():
        if name.startswith(f"{TOKENIZER}/"):
            (folder / name).unlink(missing_ok=True)


def take_over(folder: Path) -> None:
    """Makes the finished store in `UNDER_WAY` the folder's. Files that the old one did not have are left alone."""
    for name in _files_in(folder / UNDER_WAY) - _own_files(folder):
        if os.path.lexists(folder / name):
            raise NotOurs(folder / name)
    (folder / UNDER_WAY).rename(folder / SUCCESSOR)
    flush(folder)
    finish_taking_over(folder)


def finish_taking_over(folder: Path) -> None:
    """Also after a kill. The old manifest goes last, since it says which files are the old store's."""
    new = folder / SUCCESSOR
    if (new / MANIFEST).exists():
        names = _files_in(new)
        for name in _own_files(folder) - names:
            (folder / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == MANIFEST):
            _link(new / name, folder / name, folder / f"{DRAFT}link")
        for emptied in (*(folder / TOKENIZER).glob("*/"), folder / TOKENIZER):
            with contextlib.suppress(OSError):
                emptied.rmdir()
        (new / MANIFEST).unlink()
    shutil.rmtree(new, ignore_errors=True)


def _link(source: Path, target: Path, draft: Path) -> None:
    """A run that has the old file mapped keeps it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    try:
        draft.hardlink_to(source)
    except OSError:  # Some file systems have no links.
        shutil.copyfile(source, draft)
        flush(draft)
    draft.replace(target)
    draft.unlink(missing_ok=True)  # Renaming a link over another to the same file does nothing.
    flush(target.parent)


def _files_in(store: Path) -> set[str]:
    files = (path.relative_to(store).as_posix() for path in store.rglob("*") if path.is_file())
    return {name for name in files if not Path(name).name.startswith(".")}


def _own_files(folder: Path) -> set[str]:
    """Those that the store's manifest vouches for. With a damaged one, all that a store may have."""
    try:
        manifest = read_manifest(folder)
    except InputError:
        return {MANIFEST, *OWN_FILES, *_tokenizer_files(folder)}
    tokenizer = manifest.tokenizer.files if manifest.tokenizer else []
    if manifest.version < 4 and (manifest.tokenizer or not manifest.complete):
        tokenizer = _tokenizer_files(folder)
    return {MANIFEST, *manifest.contents.sizes, *manifest.block_files, *tokenizer}


def _tokenizer_files(folder: Path) -> list[str]:
    """What releases that did not list them may have written."""
    names = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
    return [path.relative_to(folder).as_posix() for name in names for path in (folder / TOKENIZER).glob(name)]
