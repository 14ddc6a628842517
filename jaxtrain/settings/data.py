"""The `data` section."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_serializer, field_validator, model_validator

from jaxtrain.errors import InputError, suggest
from jaxtrain.files.paths import exists
from jaxtrain.files.reading.opening import UTF8, Encoding
from jaxtrain.settings import number_ranges
from jaxtrain.settings.patterns import as_patterns
from jaxtrain.settings.section import Length, NonNegative, Section, Size

SYNTHETIC = "synthetic"
BUILT_IN = "python-source"
BYTES = "bytes"
HOLDOUT = "holdout"

TextDocuments = Literal["file", "paragraph", "line"]
BadRows = Literal["error", "skip"]
Droppable = Literal[
    "system", "messages", "reasoning", "tool_calls", "tools", "tool_results", "documents", "media", "fields"
]
PLAIN_TEMPLATE = "plain"


class Source(Section):
    """One entry of `data.train` or `data.eval`."""

    name: str
    """What summaries, metrics and `data.phases` call it. By default the last part of its path."""
    path: str
    """A file, a folder, a glob, a token store, `synthetic` or `python-source`."""
    weight: NonNegative | None = None
    """Its share of the rows, relative to the other weights. With no weights, shares follow the sources' sizes."""


class Phase(Section):
    """A change of batch size or mixture, which holds until the next such change."""

    step: Size
    """The first step to which the change applies; 2 or later, except in a branch."""
    global_batch: Length | None = None
    """Sequences a step from then on."""
    weights: tuple[tuple[str, NonNegative], ...] | None = None
    """The mixture from then on, as `{name: weight}`, naming every source. A weight of 0 pauses one."""

    @field_validator("weights", mode="before")
    @classmethod
    def _read_weights(cls, value: Any) -> Any:
        if not isinstance(value, dict | None):
            raise InputError("data.phases: weights go by the sources' names, as in {web: 0.7, code: 0.3}.")
        return value and tuple((str(name), weight) for name, weight in value.items())

    @field_serializer("weights")
    def _write_weights(self, weights: Any) -> Any:
        return weights and dict(weights)


class DataConfig(Section):
    """What to train on. Relative paths start at the working folder, and are saved as absolute ones."""

    train: str | tuple[Source, ...] | None = None
    """A path, a glob, `synthetic`, or a list of paths or of `{path, weight, name}`. A new model with a vocabulary of
    up to 512, or `small`, defaults to `python-source`."""
    eval: str | tuple[Source, ...] | None = None
    """Held-out data: one source, or several as `{name: path}`."""
    holdout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The share of each training source, taken from its end, that is evaluated on and never trained on."""
    tokenizer: str | None = None
    """`bytes`, a file, a folder or a name. By default that of `model.init_from` or of a token store; else `bytes`, for
    the models that have default data."""
    chat_template: str | None = None
    """In place of the tokenizer's own: a Jinja file, another tokenizer's folder or name, or `plain`."""
    seq_len: Length = 128
    """Tokens per row. Left unset, it grows to hold the longest chat or pair, up to the model's context."""
    packing: bool = True
    """Documents fill rows, masked from each other, with positions restarting; if false, one padded document a row."""
    long_documents: Literal["split", "error", "drop", "truncate"] | None = None
    """What becomes of a document that fits no row. By default packed text is split, and anything else is an error."""
    bad_rows: BadRows = "error"
    """Whether a row that cannot be trained on stops the run, or is left out, counted and listed."""
    accept_dropped: tuple[Droppable, ...] = ()
    """What rows may hold though the model never sees it, as `reasoning,tools`. Otherwise such data is refused."""
    shuffle: bool = True
    """Draw each source's rows in a new order every epoch; if false, in the order of the files."""
    phases: tuple[Phase, ...] = ()
    """Changes of batch size or mixture, as a list of `{step, global_batch, weights}`."""
    skip_steps: number_ranges.Ranges = ()
    """Steps whose batches are left out, as `7,100-120`. They change nothing, and later steps keep their batches."""
    text_field: str = "text"
    """The field of a row that holds its text."""
    text_documents: TextDocuments = "file"
    """What one document is in a plain text file."""
    encoding: str = UTF8
    """Of text, JSON and CSV files that have no byte-order mark, such as `windows-1252`, `gbk` or `shift_jis`."""

    @field_validator("train", mode="before")
    @classmethod
    def _read_train(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = [value] if "path" in value else list(value.items())
        return _read_sources("data.train", value)

    @field_validator("eval", mode="before")
    @classmethod
    def _read_eval(cls, value: Any) -> Any:
        return read_measured_sources("data.eval", value)

    @field_validator("skip_steps", mode="before")
    @classmethod
    def _read_skip_steps(cls, value: Any) -> Any:
        return number_ranges.read_ranges("data.skip_steps", value)

    @field_serializer("skip_steps")
    def _write_skip_steps(self, ranges: Any) -> Any:
        return number_ranges.written(ranges)

    _read_accept_dropped = field_validator("accept_dropped", mode="before")(as_patterns)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        Encoding(name, "data.encoding={}").codec()
        return name

    @field_validator("tokenizer", "chat_template", mode="before")
    @classmethod
    def _read_tokenizer(cls, value: Any) -> Any:
        is_path = isinstance(value, str | Path) and value not in ("", BYTES, PLAIN_TEMPLATE)
        return absolute(value) if is_path and (isinstance(value, Path) or exists(value)) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        sources = self.train_sources
        weights = [source.weight for source in sources]
        if None in weights and any(weight is not None for weight in weights):
            raise InputError(f"data.train: {sources[weights.index(None)].name} has no weight. Give all one, or none.")
        if None in weights and len(sources) > 1 and any(source.path == SYNTHETIC for source in sources):
            raise InputError("data.train: synthetic data has no size, so give each source a weight.")
        if set(weights) == {0}:
            raise InputError("data.train: every weight is 0. At least one must be above it, such as 1.")
        if self.holdout and all(source.path == SYNTHETIC for source in sources):
            raise InputError("data.holdout has no effect on synthetic data. data.eval=synthetic would work.")
        for earlier, phase in zip((0, *(phase.step for phase in self.phases)), self.phases, strict=False):
            _check_phase(phase, earlier, [source.name for source in sources])
        return self

    @property
    def train_sources(self) -> tuple[Source, ...]:
        return _as_sources(self.train or BUILT_IN)

    @property
    def eval_sources(self) -> tuple[Source, ...]:
        """Those of `eval`; `holdout` adds more."""
        return _as_sources(self.eval, name="eval") if self.eval else ()

    @property
    def evaluates(self) -> bool:
        return bool(self.eval or self.holdout)

    @property
    def rows_hold_many_documents(self) -> bool:
        return self.packing and any(source.path != SYNTHETIC for source in self.train_sources + self.eval_sources)

    def batch_sizes(self, global_batch: int) -> set[int]:
        """Every number of rows that a step may have."""
        return {global_batch} | {phase.global_batch for phase in self.phases if phase.global_batch}


def absolute(path: str | Path) -> str:
    """The same file or glob, seen from any working folder."""
    text = os.path.expanduser(path)  # noqa: PTH111  (Path.expanduser raises on an unknown user.)
    return text if "://" in text else str(Path(text).absolute())


def read_measured_sources(key: str, value: Any) -> str | tuple[Source, ...] | None:
    """One path, a list, or `{name: path}`."""
    if isinstance(value, dict):
        is_one = "path" in value and value.keys() <= Source.model_fields.keys()
        value = [value] if is_one else [{"name": name, "path": path} for name, path in value.items() if path]
    sources = _read_sources(key, value)
    if isinstance(sources, tuple) and any(source.weight is not None for source in sources):
        raise InputError(f"{key} takes no weights: each source is measured apart. Write {{name: path, ...}}.")
    return sources


def _as_sources(value: str | tuple[Source, ...], name: str | None = None) -> tuple[Source, ...]:
    return (Source(name=name or Path(value).name, path=value),) if isinstance(value, str) else value


def _read_path(key: str, path: Any) -> str:
    if not isinstance(path, str | Path) or not str(path).strip():
        raise InputError(f"{key}: {str(path)[:80]!r} is not a path. Write {key}=PATH, or a list of {{path: PATH}}.")
    return path if isinstance(path, str) and path in (SYNTHETIC, BUILT_IN) else absolute(path)


def _read_sources(key: str, value: Any) -> str | tuple[Source, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not value:
        return _read_path(key, value)
    entries = [_read_entry(key, entry) for entry in value]
    for entry, name in zip(entries, _short_names([entry["path"] for entry in entries]), strict=True):
        entry["name"] = name if entry.get("name") is None else str(entry["name"])
    name, count = Counter(entry["name"] for entry in entries).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key} lists {name} {count} times. List it once, or give each entry its own name.")
    try:
        return tuple(Source(**entry) for entry in entries)
    except ValidationError as error:
        wrong = str(error.errors()[0]["input"])[:80]
        raise InputError(f"{key}: the weight {wrong} is not a number of 0 or more, such as 0.3.") from None


def _read_entry(key: str, entry: Any) -> dict[str, Any]:
    """An entry is `PATH`, `{path: PATH, ...}`, `{PATH: WEIGHT}` or `[PATH, WEIGHT]`."""
    if isinstance(entry, Source):
        entry = entry.model_dump()
    if isinstance(entry, dict) and len(entry) == 1 and not entry.keys() & Source.model_fields.keys():
        entry = next(iter(entry.items()))
    if isinstance(entry, list | tuple) and len(entry) == 2:
        entry = {"path": entry[0], "weight": entry[1]}
    if not isinstance(entry, dict):
        entry = {"path": entry}
    for unknown in entry.keys() - Source.model_fields.keys():
        raise InputError(f"unknown key {unknown} in an entry of {key}. {suggest(str(unknown), Source.model_fields)}")
    return entry | {"path": _read_path(key, entry.get("path", ""))}


def _short_names(paths: list[str]) -> list[str]:
    """The last parts of each path: as few as tell the paths apart."""
    parts = [Path(path).parts for path in paths]
    for count in range(1, max(map(len, parts))):
        names = [str(Path(*each[-count:])) for each in parts]
        if len(set(names)) == len(set(paths)):
            return names
    return paths


def _check_phase(phase: Phase, earlier_step: int, names: list[str]) -> None:
    if phase.step <= earlier_step:
        raise InputError(
            f"data.phases: step {phase.step} must come after step {earlier_step}; step {earlier_step + 1} would work."
        )
    if phase.global_batch is None and not phase.weights:
        raise InputError(f"data.phases: step {phase.step} changes nothing. Give it global_batch or weights.")
    if phase.weights is None:
        return
    weights = dict(phase.weights)
    for unknown in weights.keys() - set(names):
        raise InputError(f"data.phases: {unknown} at step {phase.step} is not in data.train. {suggest(unknown, names)}")
    for missing in (name for name in names if name not in weights):
        raise InputError(f"data.phases: step {phase.step} gives {missing} no weight. {missing}: 0 would pause it.")
    if not any(weights.values()):
        raise InputError(f"data.phases: every weight at step {phase.step} is 0. At least one must be above it.")
