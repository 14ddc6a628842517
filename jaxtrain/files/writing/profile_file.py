"""A cluster profile on disk. Users tune profiles by hand, so one that was edited is never replaced."""

import zlib
from pathlib import Path

from jaxtrain.files.writing import replacing

_HEADER = b"# Written by jaxtrain, which replaces this file only while it is unedited (%08x).\n"
# As `doctor` and `plan --calibrate` wrote them before there was a header.
_WITHOUT_HEADER = replacing.starting(
    rb"version: [12]\nname: [^\n]*\nsource: '?(Measured by jaxtrain doctor|[^\n]*, fitted to \d+ runs of )[^#]*\Z"
)


def check_is_free(path: Path) -> None:
    replacing.check_is_free(path, _is_ours)


def write(path: Path, yaml: str) -> None:
    replacing.write_output(path, _with_header(yaml.encode()), _is_ours)


def _with_header(yaml: bytes) -> bytes:
    return _HEADER % zlib.crc32(yaml) + yaml


def _is_ours(content: bytes) -> bool:
    return content == _with_header(content.partition(b"\n")[2]) or bool(_WITHOUT_HEADER(content))
