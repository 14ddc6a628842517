"""Saves pages and pictures. Each names jaxtrain as its maker, so that a later save knows that it may replace it."""

import re
import struct
import zlib
from pathlib import Path

from jaxtrain.files.writing.replacing import write_output

_PNG_HEADER_BYTES = 33
_PNG_TEXT = b"tEXtSoftware\0jaxtrain"
_PNG_CHUNK = struct.pack(">I", len(_PNG_TEXT) - 4) + _PNG_TEXT + struct.pack(">I", zlib.crc32(_PNG_TEXT))
_SVG_COMMENT = b"\n<!-- Made by jaxtrain -->\n"
_PDF_COMMENT = b"\n% Made by jaxtrain\n"
_PAGE = re.compile(rb'<!doctype html>.{0,500}<meta name="generator" content="jaxtrain ', re.DOTALL)


def write(path: Path, content: bytes) -> None:
    """`content` is in the format that the path's suffix names. A page's template already names its maker."""
    suffix = path.suffix.lower()
    if suffix == ".png":
        content = content[:_PNG_HEADER_BYTES] + _PNG_CHUNK + content[_PNG_HEADER_BYTES:]
    write_output(path, content + {".svg": _SVG_COMMENT, ".pdf": _PDF_COMMENT}.get(suffix, b""), _is_ours)


def _is_ours(content: bytes) -> bool:
    is_picture = content.startswith(_PNG_CHUNK, _PNG_HEADER_BYTES) or content.endswith((_SVG_COMMENT, _PDF_COMMENT))
    return is_picture or bool(_PAGE.match(content))
