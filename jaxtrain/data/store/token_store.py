"""The token store: a folder of flat little-endian arrays, and a manifest that says how much of them counts.

store.json                       the `Manifest`; only ever replaced whole
tokens.uint16 or tokens.uint32   every document's ids, end to end
ends.int64                       for each document, the index after its last token
labels.int32                     aligned with the tokens, -100 for no loss; absent if no row had labels or messages
weights.float32                  aligned with the tokens; absent if every weight is 1
tokens.crc32, ends.crc32, ...    the checksums of each array's blocks: see `blocks.py`
skipped.txt                      the rows that were left out, and why; absent if none was
tokenizer/                       the tokenizer's files; absent if there was none

Version 2 adds remarks, skipped rows, and preference pairs as two documents each. Version 1 is read as having none.
Version 3 adds the checksums of blocks, which an older store can be given too, and one of the manifest itself.
Version 4 adds what was dropped from rows, the fields that were not used, the encoding, and the weights.
"""

import json
import re
import shlex
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from jaxtrain.data.raw.files import MANIFEST
from jaxtrain.data.store.blocks import Checked, checksums_name, checksums_size
from jaxtrain.data.store.shards import Corpus, LazyArray, MappedArray, OrderedEnds, Shard
from jaxtrain.errors import InputError
from jaxtrain.files.writing.replacing import in_own_folder, starting, write_file
from jaxtrain.objectives.objective import USUAL, RowKind
from jaxtrain.text import counted

VERSION = 4
# It lists every input file, of which this allows over a million.
MAX_MANIFEST_BYTES = 512 << 20
SKIPPED = "skipped.txt"
SKIPPED_ROWS_SHOWN = 3
ENDS, LABELS, WEIGHTS, TOKENIZER = "ends.int64", "labels.int32", "weights.float32", "tokenizer"
ARRAYS = {"tokens.uint16": "<u2", "tokens.uint32": "<u4", ENDS: "<i8", LABELS: "<i4", WEIGHTS: "<f4"}
OWN_FILES = (*ARRAYS, *dict.fromkeys(map(checksums_name, ARRAYS)), SKIPPED)
is_manifest = starting(rb'\s*\{\s*"format": "jaxtrain token store"')
_EARLIER_LOSSES = (
    ("does not print .* messages$", "messages"),
    ("does not print .*system messages$", "system"),
    ("does not print reasoning$", "reasoning"),
    ("does not print .*tool calls$", "tool_calls"),
    ("does not print tool definitions$", "tools"),
    ("does not print .*tool results$", "tool_results"),
)


class Damaged(InputError):
    def __init__(
        self, cause: str, advice: str = "Copy the store again, or make it again with jaxtrain prepare."
    ) -> None:
        super().__init__(f"{cause}. {advice}")
        self.cause = cause


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Recipe(_Record):
    """Everything that decides the tokens."""

    files: list[str]
    stamps: list[str]
    tokenizer_digest: str
    text_field: str
    text_documents: str
    bad_rows: str = "error"
    objective: str = USUAL["documents"]
    """The kind of rows, by the name of its usual objective."""
    encoding: str = "utf-8"
    tokenizer_settings: str = ""

    @property
    def rows(self) -> RowKind:
        return next((rows for rows, name in USUAL.items() if name == self.objective), "documents")


class TokenizerRecord(_Record):
    name: str
    fingerprint: str
    chat_digest: str
    eos_id: int | None
    is_default: bool = False
    """Nobody named it, so it is `bytes`."""
    files: list[Annotated[str, Field(pattern=r"^tokenizer(/[^/.][^/]*)+$")]] = []


class Contents(_Record):
    """What has been written, and where in the input to go on."""

    file: NonNegativeInt = 0
    records: NonNegativeInt = 0
    """How many of that file's records are done."""
    tokens_file: Literal["tokens.uint16", "tokens.uint32"] = "tokens.uint16"
    tokens: NonNegativeInt = 0
    documents: NonNegativeInt = 0
    last_end: NonNegativeInt = 0
    has_labels: bool = False
    has_weights: bool = False
    weights_checksum: int = 0
    targets: NonNegativeInt = 0
    """Tokens that carry a loss."""
    empty_rows: NonNegativeInt = 0
    kinds: list[str] = []
    longest: tuple[int, str] = (0, "")
    largest_id: tuple[int, str] = (0, "")
    checksums: tuple[int, int, int] = (0, 0, 0)
    """CRC-32 of the tokens and of the labels as int32, and of the ends."""
    remarks: dict[str, tuple[int, str]] = {}
    """For each, the number of rows that it applies to, and the first."""
    dropped: dict[str, str] = {}
    """For the remarks that tell of a loss, its name in `data.accept_dropped`."""
    unused: list[str] = []
    """The names of the fields that nothing read."""
    skipped_rows: NonNegativeInt = 0
    skipped_bytes: NonNegativeInt = 0
    first_skipped: list[str] = []

    def remark(self, text: str) -> str:
        count, first = self.remarks[text]
        return f"{text} ({counted(count, 'row')}; first at {first})"

    @property
    def lengths(self) -> dict[str, int]:
        beside = [LABELS] * self.has_labels + [WEIGHTS] * self.has_weights
        return {self.tokens_file: self.tokens, ENDS: self.documents} | dict.fromkeys(beside, self.tokens)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: length * np.dtype(ARRAYS[name]).itemsize for name, length in self.lengths.items()}
        return sizes | ({SKIPPED: self.skipped_bytes} if self.skipped_bytes else {})


class Manifest(_Record):
    format: Literal["jaxtrain token store"] = "jaxtrain token store"
    version: int = VERSION
    complete: bool = False
    tokenizer: TokenizerRecord | None = None
    contents: Contents = Contents()
    before_this_file: Contents = Contents()
    """Where to go on if the file being read is changed, as it is to mend a broken row."""
    recipe: Recipe
    block_files: dict[Annotated[str, Field(pattern=r"^\w+\.crc32$")], int] = {}
    """The CRC-32 of each."""

    @property
    def may_be_misread(self) -> bool:
        """Version 1 knew nothing of weights, masks, reasoning or tools as strings."""
        return self.version == 1 and self.contents.kinds not in ([], ["text"])

    @property
    def dropped(self) -> dict[str, str]:
        """As `Contents.dropped`. Before version 4, only a remark's wording told."""
        if self.version >= 4:
            return self.contents.dropped
        remarks = self.contents.remarks
        kinds = ((text, kind) for pattern, kind in _EARLIER_LOSSES for text in remarks if re.search(pattern, text))
        return dict(kinds)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError
        found = json.loads(path.read_bytes())
        version = found["version"]
        if version < 1 or (3 <= version <= VERSION and found.pop("crc32") != _checksum(found)):
            raise ValueError
        if version <= VERSION:
            return Manifest.model_validate(found)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a folder that jaxtrain prepare wrote.") from None
    except (ValueError, ValidationError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{path}: damaged, or not a token store's. Copy it again, or run jaxtrain prepare --overwrite."
        ) from None
    raise InputError(
        f"{folder}: a store of version {version}, but this release reads up to {VERSION}. Upgrade jaxtrain."
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Whoever writes to the folder has made sure that it is a store's."""
    fields = manifest.model_dump()
    write_file(folder / MANIFEST, json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode(), in_own_folder)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def check_command(folder: Path) -> str:
    return shlex.join(["jaxtrain", "prepare", str(folder), "--out", str(folder)])


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def check_sizes(folder: Path, manifest: Manifest) -> None:
    if not manifest.complete:
        raise InputError(f"{folder}: this token store is half-finished. Run the same jaxtrain prepare to complete it.")
    for name, size in manifest.contents.sizes.items():
        if (found := size_of(folder / name)) != size or not size:
            raise Damaged(f"{folder / name}: {found:,} bytes where the store recorded {size:,}")


def open_store(folder: Path, error: Callable[[str], Exception] = Damaged) -> tuple[Corpus, Manifest]:
    """Reads no token. `error` makes the exception for damage that is found as they are read."""
    manifest = read_manifest(folder)
    check_sizes(folder, manifest)
    contents, holds_pairs = manifest.contents, "pair" in manifest.contents.kinds

    def column(name: str, step: int = 1) -> LazyArray:
        array, sums = MappedArray(folder / name, ARRAYS[name], contents.lengths[name], step=step), checksums_name(name)
        if not manifest.block_files:
            complaint = str(Damaged(f"{folder / name}: damaged, since its documents' ends are out of order"))
            return OrderedEnds(array, contents.tokens, complaint) if name == ENDS else array
        if size_of(folder / sums) != checksums_size(contents.sizes[name]):
            raise Damaged(f"{folder / sums}: missing, or of the wrong size", f"{check_command(folder)} mends it.")
        return Checked(array, error)

    shard = Shard(
        name=str(folder),
        tokens=column(contents.tokens_file),
        ends=column(ENDS, step=2 if holds_pairs else 1),
        sides=column(ENDS) if holds_pairs else None,
        start=0,
        stop=contents.tokens,
        labels=column(LABELS) if contents.has_labels else None,
        weights=column(WEIGHTS) if contents.has_weights else None,
        holds_examples=contents.has_labels,
        longest=contents.longest,
    )
    digest = f"{contents.tokens}-" + "".join(f"{checksum:08x}" for checksum in contents.checksums)
    digest += f"{contents.weights_checksum:08x}" * contents.has_weights
    return Corpus([shard], digest, _notes(folder, manifest)), manifest


def _notes(folder: Path, manifest: Manifest) -> list[str]:
    contents = manifest.contents
    notes = [f"{counted(contents.empty_rows, 'empty row')} left out"] if contents.empty_rows else []
    if contents.skipped_rows:
        notes.append(f"{counted(contents.skipped_rows, 'bad row')} left out; {folder / SKIPPED} lists all")
        notes += [f"left out: {line}" for line in contents.first_skipped]
    notes += map(contents.remark, contents.remarks)
    if contents.unused:
        names = (name if name.isprintable() else ascii(name) for name in contents.unused)
        notes.append(f"fields not used: {', '.join(names)}")
    if manifest.tokenizer and manifest.tokenizer.eos_id is None and {"text", "completion"} & set(contents.kinds):
        notes.append(f"the tokenizer {manifest.tokenizer.name} has no end token, so none marks a text's end")
    if manifest.may_be_misread and "chat" in contents.kinds:
        notes.append(
            "warning: an earlier jaxtrain made this store, and misread weights, reasoning and some tool calls. "
            "If its chats have any, run jaxtrain prepare on them again"
        )
    if manifest.version < 4 and "pair" in contents.kinds:
        notes.append(
            "warning: an earlier jaxtrain made this store, and lost prompts under messages, conversation, context or "
            "query. If its pairs have theirs there, run jaxtrain prepare on them again"
        )
    if contents.has_weights and manifest.recipe.rows != "unpaired":
        notes.append("its loss_weight and token_weights multiply the loss")
    if contents.has_labels:
        notes.append(f"a loss on {contents.targets:,} of {counted(contents.tokens, 'token')} in all")
    return notes
