"""Token files are mapped into memory and read in any order, so those at a URL are first copied to the cache."""

import shutil
from pathlib import Path

from jaxtrain.data.raw.data_file import DataFile, sibling
from jaxtrain.errors import as_bad_input
from jaxtrain.files.paths import cache_folder, private_cache
from jaxtrain.files.reading.remote import RemotePath
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.text import short_hash, size, to_stderr

_BLOCK_BYTES = 64 << 20
_ANNOUNCED_BYTES = 256 << 20


def on_disk(file: DataFile) -> DataFile:
    """The token store or file, with what belongs beside it. Of several processes, one copies and the rest wait."""
    if not isinstance(file.path, RemotePath):
        return file
    originals = {path.relative_to(file.path.parent).as_posix(): path for path in _parts(file)}
    versions = [(str(path), path.version()) for path in originals.values() if isinstance(path, RemotePath)]
    with as_bad_input(cache_folder(), f"Set JAXTRAIN_CACHE to a folder that can hold a copy of {file.path}."):
        folder = private_cache("downloads") / short_hash(ascii(versions))
        folder.mkdir(mode=0o700, exist_ok=True)
        with alone(folder / ".lock", wait=True):
            for name, original in originals.items():
                _download(original, folder / name)
    return DataFile(folder / file.path.name, file.format)


def _parts(file: DataFile) -> list[Path]:
    path = file.path
    if file.format == "store":
        return _files_under(path)
    names = [f"{path.name}.{suffix}" for suffix in ("index", "metadata", "loss")]
    beside = (sibling(path, name) for name in ([f"{path.stem}.idx"] if file.format == "megatron" else names))
    return [part for part in (path, *beside) if part and part.exists()]


def _files_under(folder: Path) -> list[Path]:
    inside = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return [file for path in inside for file in (_files_under(path) if path.is_dir() else [path])]


def _download(original: Path, copy: Path) -> None:
    length = original.stat().st_size
    if copy.exists() and copy.stat().st_size == length:
        return
    if length >= _ANNOUNCED_BYTES:
        to_stderr(f"copying {original} ({size(length)}) to {copy.parent}")
    copy.parent.mkdir(parents=True, exist_ok=True)
    # The copy goes on from its length, so a kill costs nothing, and a short one is never taken for whole.
    with original.open("rb") as source, copy.open("ab") as target:
        source.seek(target.truncate(min(target.tell(), length)))
        shutil.copyfileobj(source, target, _BLOCK_BYTES)
