"""What reading a file yields, whatever its container and its rows' form."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import UTF8, Encoding
from jaxtrain.objectives.objective import RowKind
from jaxtrain.settings.data import BadRows, Droppable, TextDocuments

NO_LOSS = -100
LARGEST_ID = 2**31 - 1
MAX_ROW_CHARACTERS = 64 << 20

RawRow = dict[str, Any]
Message = dict[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    text_field: str = "text"
    text_documents: TextDocuments = "file"
    bad_rows: BadRows = "error"
    rows: RowKind = "documents"
    encoding: str = UTF8

    @property
    def decoding(self) -> Encoding:
        return Encoding(self.encoding, "data.encoding={} (--encoding for prepare)")


class FilePosition(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


@dataclass(slots=True)
class Text:
    """A document, or a piece of a long one."""

    place: FilePosition
    text: str
    opens: bool = True
    closes: bool = True
    has_loss: bool = True
    weight: float = 1
    """Here and below: what multiplies the loss of each of its tokens."""


@dataclass(slots=True)
class Completion:
    """One text, of which only the second part carries a loss. Of a long one, the piece where the parts meet."""

    place: FilePosition
    prompt: str
    completion: str
    opens: bool = True
    closes: bool = True
    weight: float = 1


@dataclass(slots=True)
class Chat:
    place: FilePosition
    messages: list[Message]
    trained: list[int]
    """The indices of the replies that carry a loss."""
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's own arguments for the template."""
    weight: float = 1


@dataclass(slots=True)
class ChatText:
    """A chat as its template prints it."""

    place: FilePosition
    text: str
    replies: list[tuple[int, int]]
    """The characters that carry a loss."""
    remarks: list["Remark"]
    weight: float = 1


@dataclass(slots=True)
class Ids:
    place: FilePosition
    ids: np.ndarray
    labels: np.ndarray | None = None
    weight: float | np.ndarray = 1


@dataclass(slots=True)
class AnswerPair:
    place: FilePosition
    chosen: Completion | Chat | ChatText | Ids
    rejected: Completion | Chat | ChatText | Ids
    weight: float = field(default=1, kw_only=True)


@dataclass(slots=True)
class Prompt:
    """A text, a chat or ids for the model to continue."""

    place: FilePosition
    content: str | Chat | np.ndarray
    row: RawRow


@dataclass(slots=True)
class Remark:
    """Something that the user should know of a row. Equal remarks are counted."""

    place: FilePosition
    text: str
    dropped: Droppable | None = None
    """Set if a part of the row is lost, which a run accepts only under this name in `data.accept_dropped`."""


class Unused(Remark):
    """Its text is the name of a field that nothing reads. It is told once a file, and not counted."""

    __slots__ = ()


@dataclass(slots=True)
class Broken:
    """A row that cannot be trained on, in a file that can be read further."""

    place: FilePosition
    cause: str


RawRecord = Text | Completion | Chat | ChatText | Ids | AnswerPair | Prompt | Remark | Broken


class RowError(InputError):
    """A fault of one row. Whoever knows the row's place turns it into a `Broken`."""


def checked_unicode(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{text[error.start]!a} is half of a character. Complete or remove it.") from None
    return text


def shown(value: Any) -> str:
    text = json.dumps(value[:20] if isinstance(value, list | str) else value, default=str)
    return text if len(text) <= 100 else text[:100] + "..."


def decoded(value: Any, name: str) -> Any:
    """The structure itself, if it came as a JSON string. A blank string holds none."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise RowError(f"{name} is a string that is not valid JSON: {shown(value)}. Write it as JSON.") from None
