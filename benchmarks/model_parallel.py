"""Estimate tensor, pipeline and expert parallelism on H100s: the published cases, and seeded layouts against a commit.

python -m benchmarks.model_parallel cases [NAME ...] [section.key=value ...]
python -m benchmarks.model_parallel layouts --against COMMIT [--seed N] [--layouts N] [--keep FOLDER]

Nothing runs on a GPU. A compilation takes about a minute. Seeds 261 and 263 were in view while the step was tuned.
"""

import argparse
import hashlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peers.earlier import ROOT, extract
from benchmarks.published import MODEL_PARALLEL
from benchmarks.seeded_layouts import config_of, seeded_layouts
from jaxtrain import planner
from jaxtrain.config import load_config
from jaxtrain.text import table

GIB = 2**30
LEAST_MEDIAN_GAIN, LEAST_GAIN, MOST_PLANNER_ERROR = 1.15, 0.98, 0.10
# The earlier commit gets today's, so that only the programs differ.
RATES = "planner/hardware/kernel_rates.py", "planner/hardware/rates.py", "analysis/estimate/kernel_prices.py"
# It runs in either commit's checkout.
ESTIMATE = """import json, sys
from jaxtrain.engine import devices
devices.simulate(1)
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.gpu_target import compile_for
print(json.dumps(compile_for(resolve(load_config(*sys.argv[2:], mesh=sys.argv[1])), "h100").to_json()))"""


def compiled(checkout: Path, arguments: str, kept: Path | None = None) -> dict[str, Any]:
    """`arguments` is a mesh, and then settings. The result is read from `kept` if it is there, or else left there."""
    path = kept and kept / f"{hashlib.sha256(arguments.encode()).hexdigest()[:16]}.json"
    if path and path.exists():
        return json.loads(path.read_text(encoding="utf-8"))
    print(f"Compiling --mesh {arguments}", file=sys.stderr, flush=True)
    command = [sys.executable, "-c", ESTIMATE, *arguments.split()]
    text = subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.PIPE, text=True).stdout
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return json.loads(text)


def speed(report: dict[str, Any]) -> float:
    return report["estimate"]["tokens_per_s_per_gpu"]


def check_cases(names: list[str], changes: list[str]) -> dict[str, bool]:
    met = {}
    for name in names or MODEL_PARALLEL:
        case = MODEL_PARALLEL[name]
        rows = planner.plan(load_config(*case.settings.split(), *changes), case.gpus, top=50, axes=case.axes).rows
        pick = next(row for row in rows if row.config.mesh.pp > 1 or "schedule" not in case.settings)
        layout = pick.command.split("--mesh ")[1]
        report = compiled(ROOT, f"{layout} {case.settings} {' '.join(changes)}")
        estimate, gib = report["estimate"], (report["state_bytes"] + report["temp_bytes"]) / GIB
        parts = (f"{part} {seconds / estimate['step_time_s']:.1%}" for part, seconds in estimate["parts"].items())
        print(f"{name}: --mesh {layout}\n  {', '.join(parts)}", flush=True)
        speeds = f"{speed(report):,.0f} tokens/s, planned {pick.tokens_per_s_per_gpu:,.0f}, target {case.target:,}"
        met |= {f"{name}: {speeds}": speed(report) >= case.target, f"{name}: needs {gib:.1f} GiB": report["fits"]}
    return met


def check_layouts(commit: str, seed: int, count: int, keep: Path | None) -> dict[str, bool]:
    drawn = (arguments for _, arguments in seeded_layouts(seed))
    several = (it for it in drawn if sum(f"{axis}=" in it.split()[0] for axis in ("tp", "pp", "ep")) >= 2)
    layouts, gains, errors, rows = list(itertools.islice(several, count)), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        extract(commit, Path(folder))
        for name in RATES:
            shutil.copy(ROOT / "jaxtrain" / name, Path(folder, "jaxtrain", name))
        earlier = [speed(compiled(Path(folder), arguments, keep and keep / commit)) for arguments in layouts]
    for arguments, before in zip(layouts, earlier, strict=True):
        now, planned = speed(compiled(ROOT, arguments, keep and keep / "now")), planner.predict(config_of(arguments))
        gains.append(now / before)
        errors.append(now / planned.tokens_per_s_per_gpu - 1)
        figures = f"{before:,.0f}", f"{now:,.0f}", f"{gains[-1]:.3f}", f"{errors[-1]:+.1%}"
        rows.append((planned.config.model.source_name, planned.summary(), *figures))
    print(table(("model", "layout", commit, "now", "gain", "planner's error"), rows, "<<>>>>"), end="\n\n")
    median, error = statistics.median(gains), statistics.median(map(abs, errors))
    return {
        f"The gain is {median:.3f} in the median": median >= LEAST_MEDIAN_GAIN,
        f"The least gain is {min(gains):.3f}": min(gains) >= LEAST_GAIN,
        f"The planner's step time is {error:.1%} off in the median": error <= MOST_PLANNER_ERROR,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cases").add_argument("words", nargs="*", help=f"the names are {', '.join(MODEL_PARALLEL)}")
    layouts = commands.add_parser("layouts")
    layouts.add_argument("--against", required=True, metavar="COMMIT")
    layouts.add_argument("--seed", type=int, default=264)
    layouts.add_argument("--layouts", type=int, default=20)
    layouts.add_argument("--keep", type=Path, metavar="FOLDER", help="reuse results; delete its `now` after a change")
    args = parser.parse_args()
    if args.command == "cases":
        met = check_cases([it for it in args.words if "=" not in it], [it for it in args.words if "=" in it])
    else:
        met = check_layouts(args.against, args.seed, args.layouts, args.keep)
    print(*(f"{finding}{'' if holds else ': MISSED'}." for finding, holds in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
