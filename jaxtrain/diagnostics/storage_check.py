"""Whether a folder can hold a run: every process must write there, see rank 0's files, and be able to lock."""

import contextlib
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from jaxtrain.files.locks import Busy, locked
from jaxtrain.job import coordination
from jaxtrain.job.team import PATIENCE_S

PROBE_BYTES = 8 << 20


def check_storage(folder: Path, rank: int) -> dict[str, Any]:
    """All processes must call this. It leaves nothing behind."""
    probe = folder / f".jaxtrain-doctor-{coordination.gather(secrets.token_hex(8))[0]}"
    try:
        writes = coordination.gather(_write(probe, rank))
        able = [other for other, write in enumerate(writes) if "error" not in write]
        unseen = coordination.all_processes().blind_to(probe, PATIENCE_S) if 0 in able else []
        blind = [other for other in unseen if other in able]
        intruders = _pass_the_lock_of_rank_0(probe, rank) if not blind and len(able) == len(writes) else []
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    failures: dict[str, list[int]] = {}
    for other, write in enumerate(writes):
        if "error" in write:
            failures.setdefault(write["error"], []).append(other)
    problems = [f"{coordination.name_ranks(ranks)} cannot use {folder}: {error}." for error, ranks in failures.items()]
    if blind:
        problems.append(f"{folder} is not shared: {coordination.name_ranks(blind)} cannot see the files of rank 0.")
    if intruders:
        problems.append(
            f"locks in {folder} do not hold between hosts: {coordination.name_ranks(intruders)} took one that "
            "rank 0 held. Mount it with `flock`, not `localflock` or `nolock`."
        )
    return {
        "folder": str(folder),
        "write_gbps": min((write["gbps"] for write in writes if "gbps" in write), default=None),
        "free_gib": min((write["free_gib"] for write in writes if "gbps" in write), default=None),
        "problems": problems,
    }


def _write(probe: Path, rank: int) -> dict[str, Any]:
    content = os.urandom(PROBE_BYTES)
    try:
        probe.mkdir(exist_ok=True)
        began = time.perf_counter()
        with (probe / str(rank)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        seconds = time.perf_counter() - began
        with locked(probe / f"{rank}.lock"):
            return {"gbps": PROBE_BYTES / seconds / 1e9, "free_gib": shutil.disk_usage(probe).free / 2**30}
    except OSError as error:
        return {"error": error.strerror or str(error)}


def _pass_the_lock_of_rank_0(probe: Path, rank: int) -> list[int]:
    """The ranks that it does not keep out. Some mounts lock only within a host."""
    passed = False
    with locked(probe / "0.lock") if rank == 0 else contextlib.nullcontext():
        coordination.gather(None)
        if rank:
            with contextlib.suppress(Busy, OSError), locked(probe / "0.lock"):
                passed = True
        return [other for other, theirs in enumerate(coordination.gather(passed)) if theirs]
