"""What `doctor` leaves behind: where its profile goes, and its findings as text."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.writing import profile_file

if TYPE_CHECKING:
    from jaxtrain.diagnostics.diagnosis import Diagnosis

DEFAULT_PROFILE = Path("cluster.yaml")


def profile_path(given: Path | None) -> Path:
    path = expand_home(given or DEFAULT_PROFILE)
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. --out {path / DEFAULT_PROFILE} would work.")
    profile_file.check_is_free(path)
    return path


def describe(diagnosis: "Diagnosis", more: Sequence[str] = ()) -> str:
    speeds, hosts = diagnosis.devices, {host["host"] for host in diagnosis.hosts}
    tflops = [speed["tflops"] for speed in speeds]
    simulated = " (simulated)" if diagnosis.platform == "cpu" else ""
    lines = [
        "Versions    " + ", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()),
        f"Devices     {len(speeds)} × {speeds[0]['kind']}{simulated}, {speeds[0]['memory_gib']:.0f} GiB for arrays",
    ]
    if len(diagnosis.hosts) > 1:
        lines.append(
            f"Hosts       {len(diagnosis.hosts)} processes on {', '.join(sorted(hosts))}; "
            f"all answered within {1e3 * diagnosis.round_trip_s:.1f} ms"
        )
    for folder in diagnosis.storage:
        if not folder["problems"]:
            shared = "shared, " if len(diagnosis.hosts) > 1 else ""
            lines.append(
                f"Storage     {folder['folder']}: {shared}{folder['free_gib']:,.0f} GiB free, "
                f"written at {folder['write_gbps']:.2f} GB/s a process"
            )
    lines.append(
        f"Matmul      {statistics.median(tflops):.3g} TFLOP/s a device in {speeds[0]['precision']} "
        f"(from {min(tflops):.3g} to {max(tflops):.3g})"
    )
    lines += [f"Straggler   {straggler}" for straggler in diagnosis.stragglers]
    for scope in dict.fromkeys(transfer.scope for transfer in diagnosis.transfers):
        transfers = [transfer for transfer in diagnosis.transfers if transfer.scope == scope]
        kinds = dict.fromkeys(transfer.kind for transfer in transfers)
        lines += ["", f"Bus bandwidth in GB/s: {scope}, in groups of {transfers[0].ranks}"]
        lines.append(f"{'message':>12}" + "".join(f"{kind:>16}" for kind in kinds))
        for size in dict.fromkeys(transfer.bytes for transfer in transfers):
            label = f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB"
            lines.append(f"{label:>12}" + "".join(f"{t.bus_gbps:>16.3f}" for t in transfers if t.bytes == size))
    lines += ["", *more] if more else []
    return "\n".join(
        [*lines, "", *([f"Problem: {problem}" for problem in diagnosis.problems] or ["No problem found."])]
    )
