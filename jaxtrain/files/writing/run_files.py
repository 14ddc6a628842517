"""The files that a run writes beside its checkpoints, and how each is told from another program's of the same name."""

from pathlib import Path

from jaxtrain.files.place import Place
from jaxtrain.files.writing import replacing
from jaxtrain.files.writing.replacing import Mark, starting

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
BRANCH = "branch.json"
TIMELINE = "timeline.json"
REFERENCE = "reference-v1.npz"
# Outside `checkpoints/`, so that a copy which lacks them is not mistaken for a run that never saved.
RECORD = "run.json"
LEASE_TOKEN = ".lease"
WANDB_ID = "wandb/run_id"


def versioned(first_key: str) -> Mark:
    """The mark of a JSON object that opens with `version`, and then a key that matches `first_key`."""
    return starting(rb'\{\s*"version":\s*\d+,\s*"(%s)":' % first_key.encode())


def _has_rows(content: bytes) -> bool:
    """The file is made empty, and any of its lines may be damaged or cut short."""
    is_cut_short = b"\n" not in content and b'{"step": '.startswith(content[:9]) and not content.endswith(b"}")
    return is_cut_short or (b'"data_wait_s": ' in content and b'"peak_memory_gib": ' in content)


# With the checkpoints, these are all that a run needs in order to go on in an empty folder.
COPIED: dict[str, Mark] = {
    CONFIG: starting(rb"(#[^\n]*\n|\s)*version: \d+\s(?=.*^mesh:)(?=.*^checkpoint:)(?=.*^  heartbeat_timeout_s:)"),
    METRICS: _has_rows,
    SUMMARY: starting(rb'\{\s*"version":\s*\d+,\s*"status":.*"unigram_entropy":'),
    TIMELINE: versioned("starts"),
    BRANCH: starting(rb'\{"version":\d+,"parent":.*"step":'),
    "kernels.json": versioned("kernels|attention"),
    "layouts.json": versioned(r"layouts\w*"),
    REFERENCE: starting(rb"PK\x03\x04.{26}(margins|jaxtrain)\.npy"),
    WANDB_ID: starting(rb"[\w-]{1,64}\s*\Z"),
}
MARKS = COPIED | {
    RECORD: starting(rb'\{"format": \d+, "last_checkpoint":'),
    LEASE_TOKEN: starting(rb"[0-9a-f]{0,32}\Z"),
}


def write(home: Place | Path, name: str, content: bytes) -> None:
    """`home` is a run's folder or its store. It is never made here, since it may have been moved away."""
    if "/" in name and isinstance(home, Path):
        (home / name).parent.mkdir(exist_ok=True)
    replacing.write_file(home / name, content, MARKS[name])


def remove(home: Place | Path, name: str) -> None:
    if isinstance(home, Path):
        replacing.remove_file(home / name, MARKS[name])
    else:
        (home / name).remove()
