"""Finds the files that a path, a folder or a glob means, and tells their formats and their changes."""

import difflib
import glob
import hashlib
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxtrain.data.raw.data_file import RAW_FORMATS, DataFile, Format, sibling
from jaxtrain.data.raw.folder_contents import NOT_DATA, LeftOut, beside_the_data, named_as_held_out, other_splits
from jaxtrain.data.raw.records import ReadOptions
from jaxtrain.errors import InputError, as_bad_input
from jaxtrain.files.reading.remote import RemotePath, path_of
from jaxtrain.settings.data import BUILT_IN
from jaxtrain.text import counted

MANIFEST = "store.json"
# Inside a store, a newer one that is taking its place: see `store/replacing.py`.
SUCCESSOR = ".jaxtrain-successor"
READABLE = "Give data that can be read."

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".bin": "megatron",
    ".ds": "datatrove",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# Reading one of these as plain text would train on its syntax.
_UNREADABLE = (".npy", ".npz", ".pkl", ".pt", ".xlsx", ".docx", ".pdf", ".zip", ".tar", ".tgz")
# After a data file's own extension, these mark a download that stopped, or a compression that is not read.
_WRAPPERS = (".part", ".partial", ".crdownload", ".incomplete", ".lz4", ".br", ".zip", ".7z", ".rar")
_COMPANION = re.compile(r"\.idx$|\.ds\.(index|metadata|loss)$", re.IGNORECASE)

# Inputs up to this size are compared by their whole content; larger ones by their times and a sample.
HASHED_BYTES = 32 << 20
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    skipped: LeftOut
    doubtful: list[Path]
    """Files that a folder or a glob took in, though their names say that they are held out."""

    @property
    def is_raw(self) -> bool:
        return self.files[0].format in RAW_FORMATS

    @property
    def notes(self) -> list[str]:
        notes = []
        for reason in dict.fromkeys(self.skipped.values()):
            paths = [path for path in self.skipped if self.skipped[path] == reason]
            notes.append(f"{counted(len(paths), 'file')} left out as {reason}: {_first_names(paths)}")
        return notes

    def check_none_is_held_out(self) -> None:
        if self.doubtful:
            raise InputError(
                f"{self.doubtful[0]} is named as held-out data, but would be trained on with the other files. "
                "Name only those, with a narrower glob; to train on it too, name it by itself or rename it."
            )


def _first_names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")


def find_files(
    patterns: Sequence[str], leave_out: Path | None = None, options: ReadOptions | None = None, held_out: bool = False
) -> Listing:
    """The data files in the given order, those of a folder or a glob by name, each once.

    Of a folder with several splits, those are the training split's, or a `held_out` one's.
    """
    files: dict[Path, DataFile] = {}
    skipped: LeftOut = {}
    doubtful: list[Path] = []
    for pattern in patterns:
        with as_bad_input(pattern, READABLE):
            found = _find(pattern, leave_out and leave_out.resolve(), skipped, options or ReadOptions())
            if pattern != BUILT_IN and (folder := path_of(pattern)).is_dir():
                skipped |= (others := other_splits(found, folder, held_out))
                found = [file for file in found if file.path not in others]
            doubtful += [] if held_out else named_as_held_out(found)
        for file in found:
            files.setdefault(file.path, file)
    raw = [file for file in files.values() if file.format in RAW_FORMATS]
    if tokenised := raw and [file for file in files.values() if file.format not in RAW_FORMATS]:
        raise InputError(
            f"{tokenised[0].path} is already tokenised and {raw[0].path} is not, so they cannot form one source. "
            "Name one kind, with a glob if need be."
        )
    return Listing(list(files.values()), {path: why for path, why in skipped.items() if path not in files}, doubtful)


def _find(pattern: str, leave_out: Path | None, skipped: LeftOut, options: ReadOptions) -> list[DataFile]:
    if pattern == BUILT_IN:
        return _python_source()
    found: list[DataFile] = []
    matches, is_glob = _matches(pattern), _is_glob(pattern)
    for path in matches:
        if path.name == MANIFEST:
            path = path.parent
        if leave_out and path.resolve().is_relative_to(leave_out) and is_glob:
            continue
        if path.is_dir():
            found += _in_folder(path, leave_out, skipped)
        elif not (is_glob and _COMPANION.search(path.name)) or path.suffix.lower() == ".idx":
            found.append(_named_file(path))
    if is_glob or path_of(pattern).is_dir():
        stores = {file.path for file in found if file.format == "store"}
        found = [file for file in found if not stores or stores.isdisjoint(file.path.parents)]
        skipped |= (others := beside_the_data(found, options))
        found = [file for file in found if file.path not in others]
    if not found:
        raise InputError(
            f"{pattern}: holds no data files ({', '.join(_FORMATS)}). "
            "To read other files as plain text, name them with a glob, as in 'FOLDER/**/*.py'."
        )
    return found


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[") and not path_of(pattern).exists()


def _matches(pattern: str) -> list[Path]:
    path = path_of(pattern)
    if isinstance(path, RemotePath):
        path.forget_listings()
    if path.exists():
        return [path]
    if megatron := sibling(path, path.name + ".bin"):
        return [megatron]
    if _is_glob(pattern):
        matches = path.matches() if isinstance(path, RemotePath) else _local_matches(path)
        if not matches:
            raise InputError(f"{pattern}: no file matches. Give an existing file, folder or glob.")
        return matches
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if nearest := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75):
        raise InputError(f"{pattern}: no such file or folder. Did you mean {path.parent / nearest[0]}?")
    if isinstance(path, RemotePath):
        raise InputError(f"{pattern}: no such file or folder. Check the URL, and the credentials if it is private.")
    several = " For several, write [A, B], or [{A: 0.7}, {B: 0.3}] with weights." * bool(re.search("[,:]", pattern))
    raise InputError(f"{pattern}: no such file or folder. Give an existing file, folder or glob.{several}")


def _local_matches(pattern: Path) -> list[Path]:
    # A folder that exists is taken as it is written, even with brackets in its name.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207  (No dot files.)
    return sorted(root / name for name in names)


def _suffix(path: Path) -> str:
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if suffixes and suffixes[-1] in _COMPRESSED:
        suffixes.pop()
    if suffixes[-2:] in ([".jsonl", ".txt"], [".json", ".txt"], [".csv", ".txt"]):  # As Notepad saves it.
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def _wraps_data(path: Path) -> bool:
    return path.suffix.lower() in _WRAPPERS and _suffix(path.with_suffix("")) in _FORMATS


def _is_only_copy_of_data(path: Path) -> bool:
    return _wraps_data(path) and not path.with_suffix("").exists()


def _named_file(path: Path) -> DataFile:
    if not path.is_file():
        raise InputError(f"{path}: not a regular file. Data is read more than once, so save it to a file first.")
    suffix = _suffix(path)
    if suffix == ".idx":
        return DataFile(sibling(path, path.stem + ".bin") or path.with_suffix(".bin"), "megatron")
    if _COMPANION.search(path.name):
        return DataFile(path.with_suffix(""), "datatrove")
    if _wraps_data(path):
        raise InputError(f"{path}: an unfinished download, or packed in a way that is not read. Finish or unpack it.")
    if suffix in _UNREADABLE:
        raise InputError(
            f"{path}: {suffix} files are not read. Save the data as JSON Lines, CSV, Parquet or plain text."
        )
    return DataFile(path, _FORMATS.get(suffix, "text"))


def _in_folder(
    folder: Path, leave_out: Path | None, skipped: LeftOut, above: tuple[Path, ...] = ()
) -> Iterator[DataFile]:
    real = folder.resolve()
    if real == leave_out or real in above:
        return
    if (folder / MANIFEST).exists():
        yield DataFile(folder / SUCCESSOR if (folder / SUCCESSOR / MANIFEST).exists() else folder, "store")
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            yield from _in_folder(path, leave_out, skipped, (*above, real))
        elif _suffix(path) in _FORMATS or path.suffix.lower() == ".idx" or _is_only_copy_of_data(path):
            yield _named_file(path)
        elif not _COMPANION.search(path.name):
            skipped[path] = NOT_DATA


def _python_source() -> list[DataFile]:
    """The standard library's top-level modules and its language reference: about 5 MB of code and English."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*sorted(library.glob("[a-z]*.py")), *library.glob("pydoc_data/topics.py")]
    files = [DataFile(path, "text") for path in paths if path.name != "sitecustomize.py"]
    if not files:
        raise InputError(f"This Python keeps no source in {library}. Set data.train to a file, or to synthetic.")
    return files


def content_digest(path: Path, budget: int) -> str:
    """A hash of the file, or of about `budget` bytes spread evenly over it if it is larger."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= budget:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
        digest, gaps = hashlib.sha256(str(size).encode()), max(1, min(budget // _SAMPLE_BYTES, 64))
        for gap in range(gaps + 1):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, max(0, size - _SAMPLE_BYTES) * gap // gaps))
        return digest.hexdigest()[:32]


def stamps(files: Sequence[DataFile]) -> list[str]:
    """For each file, a string that changes when the file does."""
    local = [file.path for file in files if not isinstance(file.path, RemotePath)]
    with as_bad_input("the data", READABLE):
        of_local = iter(_local_stamps(local) if local else [])
        return [file.path.version() if isinstance(file.path, RemotePath) else next(of_local) for file in files]


def _local_stamps(paths: list[Path]) -> list[str]:
    budget, sizes = HASHED_BYTES // len(paths), [path.stat() for path in paths]
    all_small = sum(status.st_size for status in sizes) <= HASHED_BYTES
    return [
        content_digest(path, status.st_size)
        if all_small or status.st_size <= budget
        # No program can put the change time back, as `cp -p` and `touch` do the modification time.
        else f"{content_digest(path, budget)} {status.st_mtime_ns} {status.st_ctime_ns}"
        for path, status in zip(paths, sizes, strict=True)
    ]
