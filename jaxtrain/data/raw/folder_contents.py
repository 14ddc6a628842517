"""Tells a folder's data from what lies beside it: descriptions, other splits, and other programs' leftovers."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.raw.csv_rows import is_other_table
from jaxtrain.data.raw.data_file import DataFile, sibling
from jaxtrain.data.raw.records import ReadOptions
from jaxtrain.errors import InputError
from jaxtrain.files.reading.json_file import read_json

NOT_DATA = "not data"
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state|metadata)(\.(md|txt|rst|json))?", re.IGNORECASE
)
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing",
}
# What may stand beside a split's word in a name, as in `datasets`.
_SEPARATOR = r"[-._ 0-9]"
_BARE_NAME = re.compile(rf"({_SEPARATOR}|of)*(\.\w+)*")

LeftOut = dict[Path, str]
"""Why each file is not read, in words that follow "left out as"."""


def beside_the_data(files: list[DataFile], options: ReadOptions) -> LeftOut:
    left_out = dict.fromkeys(_unlisted_arrow_files(files), NOT_DATA)
    left_out |= dict.fromkeys(_megatron_parts(files), "parts of a merged Megatron file")
    about = {file for file in files if file.format != "store" and _ABOUT_THE_DATA.fullmatch(file.path.name)}
    strays = {file for file in files if _is_stray(file, options)}
    # Among token files, a .bin with no index is more likely half copied than stray.
    if any(file.format in ("megatron", "datatrove") for file in set(files) - strays):
        strays = {file for file in strays if file.format != "megatron"}
    # With nothing else to read, the error that a stray file raises is the best help.
    if data := set(files) - about - strays:
        left_out |= {file.path: NOT_DATA for file in files if file in strays}
    # Beside a data set's rows, its README is not data. Among other prose, it is.
    if any(file.format != "text" for file in data or strays):
        left_out |= {file.path: NOT_DATA for file in files if file in about}
    return left_out


def other_splits(files: list[DataFile], folder: Path, held_out: bool) -> LeftOut:
    """In a folder with a training split and others, the files of those that were not asked for."""
    splits = _splits({file: file.path.relative_to(folder).parts for file in files})
    found = set(splits.values())
    if "train" not in found or not found & {"validation", "test"}:
        return {}
    wanted = ("validation" if "validation" in found else "test",) if held_out else ("train", None)
    return {
        path: f"the {split} split" if split else "of no split" for path, split in splits.items() if split not in wanted
    }


def named_as_held_out(files: list[DataFile]) -> list[Path]:
    """The files of a held-out split, if others came with them. With no training split, only a bare name makes one."""
    splits = _splits({file: (file.path.name,) for file in files})
    has_train = "train" in splits.values()
    named = [
        path
        for path, split in splits.items()
        if split in ("validation", "test") and (has_train or _BARE_NAME.fullmatch(_read_name(path.name)[1]))
    ]
    return named if len(named) < len(files) else []


def _splits(names: dict[DataFile, tuple[str, ...]]) -> dict[Path, str | None]:
    """Each file's split, by the first of its names that has one.

    Prose has titles such as blood-test.txt. So among plain text, names count only if they differ in nothing else.
    """
    read = {file: [each for each in map(_read_name, parts) if each[0]] for file, parts in names.items()}
    by_rest = defaultdict(set)
    for split, rest in itertools.chain.from_iterable(read.values()):
        by_rest[re.sub(_SEPARATOR, "", rest)].add(split)

    def counts(file: DataFile, rest: str) -> bool:
        return file.format != "text" or len(by_rest[re.sub(_SEPARATOR, "", rest)]) > 1

    return {file.path: next((split for split, rest in read[file] if counts(file, rest)), None) for file in names}


def _read_name(name: str) -> tuple[str | None, str]:
    """The split that it names, and the rest of it."""
    for split, words in _SPLITS.items():
        if word := re.search(rf"(?:^|{_SEPARATOR})({words})(?:{_SEPARATOR}|$)", name.lower()):
            return split, word.string[: word.start(1)] + word.string[word.end(1) :]
    return None, name


def _is_stray(file: DataFile, options: ReadOptions) -> bool:
    if file.format == "megatron":
        return file.path.exists() and not sibling(file.path, file.path.stem + ".idx")
    return file.format == "csv" and is_other_table(file.path, options)


def _unlisted_arrow_files(files: list[DataFile]) -> Iterator[Path]:
    """`datasets` keeps the results of `map` and `shuffle` beside a saved data set, whose own files state.json lists."""
    arrows = [file.path for file in files if file.format == "arrow"]
    for folder in dict.fromkeys(path.parent for path in arrows):
        listed = read_json(folder / "state.json").get("_data_files") if (folder / "state.json").is_file() else None
        if isinstance(listed, list):
            names = [entry.get("filename") for entry in listed if isinstance(entry, dict)]
            for missing in (name for name in names if isinstance(name, str) and not (folder / name).is_file()):
                raise InputError(f"{folder / missing}: missing, though state.json lists it. Copy the data set again.")
            yield from (path for path in arrows if path.parent == folder and path.name not in names)


def _megatron_parts(files: list[DataFile]) -> Iterator[Path]:
    """With `--partitions`, Megatron leaves each PREFIX_N_KEY_document.bin beside their sum, PREFIX_KEY_document.bin."""
    sizes = {file.path: file.path.stat().st_size for file in files if file.format == "megatron" and file.path.exists()}
    parts = defaultdict(list)
    for path in sizes:
        for number in re.finditer(r"_\d+(?=_)", path.name):
            parts[path.with_name(path.name[: number.start()] + path.name[number.end() :])].append(path)
    for merged, paths in parts.items():
        if sizes.get(merged) == sum(sizes[path] for path in paths):
            yield from paths
