"""The one way from a user's file to text: xopen undoes any compression, and webencodings decodes.

A byte-order mark decides the encoding. A file without one must be valid in the encoding that the caller names.
"""

import codecs
import functools
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import webencodings
from xopen import xopen

from jaxtrain.errors import InputError, Unreachable
from jaxtrain.files.paths import expand_home, is_url
from jaxtrain.files.place import read
from jaxtrain.files.storage import place_of

UTF8 = "utf-8"
CHUNK_BYTES = 1 << 16
_MARK = "\ufeff"
_OTHER_ENCODINGS = "windows-1250, windows-1251, gbk, big5, shift_jis, euc-kr, macintosh or utf-16le"


class Encoding(NamedTuple):
    name: str = UTF8
    setting: str | None = None
    """How the user names another, with `{}` for the name. None for a file that must be Unicode."""

    def codec(self) -> webencodings.Encoding:
        """By the web's name for it, such as `windows-1252`, or by Python's, such as `cp932`."""
        try:
            if known := webencodings.lookup(self.name):
                return known
            "".encode(self.name)  # Unlike `codecs.lookup`, this refuses codecs that are not for text, such as base64.
            return webencodings.Encoding(self.name, codecs.lookup(self.name))
        except (LookupError, ValueError):
            given = (self.setting or "{}").format(self.name[:80])
            raise InputError(
                f"{given}: no such encoding. {UTF8} would work, as would windows-1252, {_OTHER_ENCODINGS}."
            ) from None

    def refusal(self, place: str, cause: str) -> InputError:
        if not self.setting:
            return InputError(f"{place}: {cause}. Save it as UTF-8 text.")
        return InputError(
            f"{place}: {cause}. Save it as UTF-8 text, or name its encoding: {self.setting.format('windows-1252')} "
            f"reads what Excel saves in Western languages, and it may also be {_OTHER_ENCODINGS}."
        )


UNICODE = Encoding()


def read_lines(
    file: IO[bytes], path: Path, longest: int, encoding: Encoding = UNICODE, keep_line_ends: bool = False
) -> Iterator[tuple[int, str]]:
    """Each line with its number, ending in a plain newline unless its own is kept, in constant memory.

    A line over `longest` characters comes in parts. The file is left open.
    """
    number, at_start = 1, True
    for line in _lines(_decoded(_chunks(file), path, encoding), longest, keep_line_ends):
        if at_start and line[0] == _MARK:  # Joined files keep their marks.
            line = line.lstrip(_MARK)
        yield number, line
        at_start = line.endswith(("\n", "\r"))
        number += at_start


def read_text(path: str | Path, what: str, max_bytes: int, encoding: Encoding = UNICODE) -> str:
    """A whole file, with its line ends as they are. `what` is such as "a YAML file"."""

    def limited(chunks: Iterator[bytes]) -> Iterator[bytes]:
        size = 0
        for chunk in chunks:
            if (size := size + len(chunk)) > max_bytes:
                raise InputError(f"{path}: larger than {max_bytes:,} bytes, the limit for {what}.")
            yield chunk

    try:
        with _open(path, max_bytes) as file:
            return "".join(_decoded(limited(_chunks(file)), path, encoding))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of {what}.") from None


def _open(path: str | Path, max_bytes: int) -> IO[bytes]:
    """A URL is such as that of the `config.yaml` in a run's store."""
    if isinstance(path, str) and is_url(path):
        return io.BytesIO(read(place_of(path), max_bytes))
    return expand_home(path).open("rb")


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    plain = xopen(file, "rb", threads=0)  # With threads, xopen starts other programs.
    yield from iter(functools.partial(plain.read, CHUNK_BYTES), b"")


def _decoded(chunks: Iterable[bytes], path: str | Path, encoding: Encoding) -> Iterator[str]:
    """The text in pieces, none of which ends between a CR and its LF. Any fault is named by its line."""
    line, line_ends = 1, io.IncrementalNewlineDecoder(None, translate=False)
    try:
        for decoded in webencodings.iter_decode(chunks, encoding.codec(), "strict")[0]:
            text = line_ends.decode(decoded)
            if "\0" in text:  # UTF-32, UTF-16 without its mark, and most binary files would otherwise pass.
                line += _count_line_ends(text.partition("\0")[0])
                raise encoding.refusal(f"{path}, line {line}", "holds a NUL byte, so it is not UTF-8 text")
            yield text
            line += _count_line_ends(text)
        yield line_ends.decode("", final=True)
    except UnicodeError as error:
        name = encoding.name
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(error.encoding, "ignore")
            line += _count_line_ends(line_ends.decode(before, final=True))
            name = error.encoding if error.encoding.startswith("utf") else name
        raise encoding.refusal(f"{path}, line {line}", f"not {name.upper()} text") from None
    except (InputError, Unreachable, MemoryError):
        raise
    except Exception as error:  # Each decompressor that xopen may choose has errors of its own.
        raise InputError(
            f"{path}, line {line}: the file is damaged ({error}). Copy or download it again, "
            "or rename it if it is not compressed as its name says."
        ) from None


def _count_line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _lines(texts: Iterable[str], longest: int, keep_line_ends: bool) -> Iterator[str]:
    """A line may span any number of the texts."""
    held: list[str] = []
    room = longest
    for text in texts:
        buffer = io.StringIO(text, newline="" if keep_line_ends else None)
        while part := buffer.readline(room):
            room -= len(part)
            if room and part[-1] not in "\r\n":
                held.append(part)
                continue
            yield "".join([*held, part]) if held else part
            held, room = [], longest
    if held:
        yield "".join(held)
