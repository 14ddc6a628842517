"""Play MaxText's own step through the estimator, for runs that others have timed; and jaxtrain's for the same work.

make estimate-accuracy ARGS="[RUN ...] [--keep FOLDER]"

No rate is fitted to these runs. Each takes about two minutes to compile.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timed_runs.runs import RUNS, TimedRun
from jaxtrain import planner
from jaxtrain.analysis.estimate.playback import Playback
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.analysis.hlo import ENTRY
from jaxtrain.config import load_config
from jaxtrain.engine import devices
from jaxtrain.engine.gpu_target import compile_for
from jaxtrain.planner.hardware.kernel_rates import KNOWN_ERROR
from jaxtrain.text import table

MOST_ERROR, MOST_TOO_FAST_IN_THE_MEDIAN = 0.10, 0.05
COLUMNS = "run", "timed s", "estimated", "error", "jaxtrain's, estimated", "its speed over MaxText's", "its layout"


def maxtext_seconds(run: TimedRun, folder: Path) -> float:
    if not (file := folder / f"{run.name}.hlo").exists():
        command = [sys.executable, "-m", "benchmarks.timed_runs.maxtext_compile", run.name, file]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    schedule = GpuProgram(file.read_text(encoding="utf-8"), {"replica": run.gpus // run.shards, "dp": run.shards})
    return float(Playback(schedule, planner.load_cluster("h100"), Routing(), None).play(ENTRY).seconds)


def own_seconds(run: TimedRun) -> tuple[float, str]:
    pick = planner.plan(load_config(*run.own_settings), run.gpus, top=1).best
    report = compile_for(pick.config, "h100")
    if not (report.fits and report.estimate):
        sys.exit(f"{pick.command} does not fit, or has no estimate.")
    return report.estimate.step_time_s, pick.summary()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", choices=[run.name for run in RUNS], help="%(choices)s")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep MaxText's programs there, and reuse them")
    args = parser.parse_args()
    devices.simulate(1)
    rows, errors, estimates = [], {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for run in (run for run in RUNS if run.name in args.runs or not args.runs):
            theirs, (ours, layout) = maxtext_seconds(run, folder), own_seconds(run)
            estimates[run.name], errors[run.name] = theirs, theirs / run.seconds - 1
            figures = f"{run.seconds:.3f}", f"{theirs:.3f}", f"{errors[run.name]:+.1%}", f"{ours:.3f}"
            rows.append((run.name, *figures, f"{theirs / ours:.2f}", layout))
    print(table(COLUMNS, rows, "<>>>>><"))
    median = statistics.median(errors.values())
    met = {f"{name} is {error:+.1%} off": False for name, error in errors.items() if abs(error) > MOST_ERROR}
    met[f"The median error is {median:+.1%}"] = median >= -MOST_TOO_FAST_IN_THE_MEDIAN
    if all(pair := [estimates.get(f"llama2-70b-fp8-{gpus}") for gpus in (64, 256)]):
        met[f"From 64 to 256 GPUs, FP8's step takes {pair[1] / pair[0] - 1:.1%} longer"] = pair[1] > 1.01 * pair[0]
    if not args.runs:
        shown = [f"{abs(error):.0%}" for error in (min(errors.values()), max(errors.values()), median)]
        met[f"`plan` and `explain` state {', '.join(shown)}"] = re.findall(r"\d+%", KNOWN_ERROR) == shown
    print(*(f"{finding}{'' if holds else ': MISSED'}." for finding, holds in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
