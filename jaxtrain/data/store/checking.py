"""Checks a token store from end to end, which takes as long as reading it."""

from pathlib import Path

from jaxtrain.data.store.blocks import checksum_of, checksums_name, write_checksums
from jaxtrain.data.store.token_store import (
    ARRAYS,
    ENDS,
    LABELS,
    WEIGHTS,
    Contents,
    Damaged,
    Manifest,
    check_command,
    check_sizes,
    write_manifest,
)

# Of one source's stores, this much is checked on opening, so that the damage is found before anything compiles.
CHECKED_ON_OPENING = 256 << 20
# With no checksums of blocks there is no later chance, which is worth a longer wait.
CHECKED_ON_OPENING_WITHOUT_BLOCKS = 4 << 30


def check_on_opening(folder: Path, manifest: Manifest, stores: int = 1) -> list[str]:
    """Checks one of so many stores if it is small enough. Returns a warning if it will not be checked at all."""
    limit = CHECKED_ON_OPENING if manifest.block_files else CHECKED_ON_OPENING_WITHOUT_BLOCKS
    if sum(manifest.contents.sizes.values()) <= limit // stores:
        check_arrays(folder, manifest.contents)
        for name in _damaged_block_files(folder, manifest):
            raise Damaged(
                f"{folder / name}: damaged, though the tokens are whole", f"{check_command(folder)} mends it."
            )
    elif not manifest.block_files:
        return [
            f"warning: {folder} has no checksums of its blocks, and is too large to check at every start, so damage "
            f"would go unseen. {check_command(folder)} checks it once, and adds them"
        ]
    return []


def check_arrays(folder: Path, contents: Contents) -> None:
    """Against the checksums that every version keeps, which were made before the values reached the disk."""
    sums = dict(
        zip(
            (contents.tokens_file, LABELS, ENDS, WEIGHTS), (*contents.checksums, contents.weights_checksum), strict=True
        )
    )
    for name, length in contents.lengths.items():
        summed = ARRAYS[name] if name in (ENDS, WEIGHTS) else "<i4"
        if length and checksum_of(folder / name, length, ARRAYS[name], summed) != sums[name]:
            raise Damaged(f"{folder / name}: damaged, since it does not match its checksum in store.json")


def with_block_files(folder: Path, manifest: Manifest) -> Manifest:
    """Checks the arrays, and writes the checksums of their blocks unless those are there and whole."""
    check_arrays(folder, manifest.contents)
    if manifest.block_files and not _damaged_block_files(folder, manifest):
        return manifest
    files = {checksums_name(name): write_checksums(folder / name) for name in manifest.contents.lengths}
    return manifest.model_copy(update={"block_files": files})


def check_and_mend(folder: Path, manifest: Manifest) -> None:
    """For a finished store of any version. Its arrays and its version stay as they are."""
    check_sizes(folder, manifest)
    if (checked := with_block_files(folder, manifest)) != manifest:
        write_manifest(folder, checked)


def _damaged_block_files(folder: Path, manifest: Manifest) -> list[str]:
    files = manifest.block_files
    return [name for name in files if not (folder / name).is_file() or checksum_of(folder / name) != files[name]]
