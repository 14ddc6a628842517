"""A checkpoint's manifest, and the checksums in it. No JAX here."""

import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.files.place import MANIFEST, Place, read
from jaxtrain.settings.separate_runs import with_runs_apart_if_needed

# Format 2 adds `own_code`, and arrays of any type and shape for the state of a user's optimizer.
# Format 3 adds `start`, `adapter_sums`, `own_family`, the rows of `lora.tokens`, all of the tokenizer's files, and
# the arrays `reference` and `average`.
FORMAT = 3
# Enough for the checksums of half a million files.
MAX_BYTES = 64 << 20
THREADS = 8
_PARTS = {
    **dict.fromkeys(("progress", "config", "data", "tokenizer", "small_leaves", "files"), dict),
    **{"milestone": bool, "arrays": list, "origin": dict | None},
}

Checksums = dict[str, list[int]]
"""For each file, its size and its CRC-32."""


class DamagedCheckpoint(Exception):
    """A checkpoint is not as it was written."""


def encode_manifest(manifest: dict[str, Any]) -> bytes:
    """JSON whose first line holds the checksum of the others."""
    rest = json.dumps(manifest, indent=1).encode()[1:]
    return b'{"crc32": %d,' % zlib.crc32(rest) + rest


def read_manifest(folder: Place) -> dict[str, Any]:
    try:
        content = read(folder / MANIFEST, MAX_BYTES)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{MANIFEST}, which marks it complete, is missing") from None
    except OSError as error:
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read ({error.strerror})") from None
    first, comma, rest = content.partition(b",")
    if not rest or first + comma != b'{"crc32": %d,' % zlib.crc32(rest):
        raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedCheckpoint(f"{MANIFEST} is not JSON") from None
    if isinstance(number := manifest.get("format"), int) and number > FORMAT:
        raise InputError(
            f"{folder} has checkpoint format {number}, and this jaxtrain reads up to {FORMAT}. "
            f"Use jaxtrain {manifest.get('written_by')}, which wrote it."
        )
    if part := _invalid_part(manifest):
        raise DamagedCheckpoint(f"{MANIFEST} has no valid {part}")
    has_own_optimizer = isinstance(own_code := manifest.get("own_code"), dict) and "optimizer" in own_code
    return manifest | {"config": with_runs_apart_if_needed(manifest["config"], has_own_optimizer)}


def _invalid_part(manifest: dict[str, Any]) -> str | None:
    """The checksum rules out accidents, but another program may have written both."""
    if manifest.get("format") not in range(1, FORMAT + 1):
        return "format"
    for part, kind in _PARTS.items():
        if part not in manifest or not isinstance(manifest[part], kind):  # type: ignore[arg-type]
            return part
    if not isinstance(manifest["progress"].get("step"), int):
        return "step"
    for name, entry in manifest["files"].items():
        is_inside = not os.path.isabs(name) and ".." not in name.split("/") and name.isprintable()  # noqa: PTH117
        if not (is_inside and isinstance(entry, list) and list(map(type, entry)) == [int, int]):
            return "list of files"
    return None


def checksums(folder: Place, names: Iterable[str]) -> Checksums:
    """Raises `DamagedCheckpoint` for a file that cannot be read."""

    def of_file(name: str) -> tuple[str, list[int]]:
        size = crc = 0
        try:
            for block in (folder / name).blocks():
                size, crc = size + len(block), zlib.crc32(block, crc)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing") from None
        except OSError as error:
            raise DamagedCheckpoint(f"{name} cannot be read ({error.strerror})") from None
        return name, [size, crc]

    with ThreadPoolExecutor(THREADS) as pool:
        return dict(pool.map(of_file, names))


def verify_files(folder: Place, expected: Checksums) -> None:
    for name, found in checksums(folder, expected).items():
        if found[0] != expected[name][0]:
            raise DamagedCheckpoint(f"{name} has {found[0]:,} bytes instead of {expected[name][0]:,}")
        if found != expected[name]:
            raise DamagedCheckpoint(f"{name} does not match its checksum")
