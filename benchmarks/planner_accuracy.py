"""Compare the planner with the step compiled for H100s. Both are models: nothing runs on a GPU.

python -m benchmarks.planner_accuracy [--seed N] [--layouts N] [--picks PRESET:GPUS ...] [--keep FOLDER]

A compilation takes about a minute. The planner's form was chosen with seeds 1 to 9 in view; any other is held out.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.seeded_layouts import config_of, seeded_layouts
from jaxtrain import planner
from jaxtrain.config import load_config
from jaxtrain.engine import devices
from jaxtrain.text import table

MOST_MEMORY_ERROR, MOST_MEDIAN_TIME_ERROR, MOST_TIME_ERROR = 0.10, 0.10, 0.25
LEAST_SHARE_OF_THE_BEST = 0.95
PICKS = "llama3-8b:8", "mixtral-8x7b:64"
GIB = 2**30


class Compared(NamedTuple):
    planned: planner.Prediction
    gib: float
    fits: bool
    seconds: float

    @property
    def memory_error(self) -> float:
        return self.planned.peak_gib / self.gib - 1

    @property
    def time_error(self) -> float:
        return self.planned.step_time_s / self.seconds - 1


def compared(arguments: str, keep: Path | None) -> Compared:
    config = config_of(arguments)
    path = keep and keep / f"{hashlib.sha256(arguments.encode()).hexdigest()[:16]}.json"
    if path and path.exists():
        report = json.loads(path.read_text(encoding="utf-8"))
    else:
        from jaxtrain.engine.gpu_target import compile_for

        print(f"Compiling --mesh {arguments}", file=sys.stderr, flush=True)
        report = compile_for(config, "h100").to_json()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(report), encoding="utf-8")
    if not report["estimate"]:
        sys.exit(f"--mesh {arguments}: {report['notices'][-1]}")
    gib = (report["state_bytes"] + report["temp_bytes"]) / GIB
    return Compared(planner.predict(config), gib, report["fits"], report["estimate"]["step_time_s"])


def show(labels: list[str], results: list[Compared]) -> None:
    rows = [
        (
            label,
            it.planned.summary(),
            f"{it.gib:.1f}",
            f"{it.memory_error:+.1%}",
            f"{it.seconds:.3g}",
            f"{it.time_error:+.1%}",
        )
        for label, it in zip(labels, results, strict=True)
    ]
    print(table(("run", "layout", "GiB", "planner's error", "step s", "planner's error"), rows, "<<>>>>"))


def check_layouts(seed: int, count: int, keep: Path | None) -> dict[str, bool]:
    kinds, arguments = zip(*itertools.islice(seeded_layouts(seed), count), strict=True)
    results = [compared(each, keep) for each in arguments]
    models = (it.planned.config.model for it in results)
    names = (model.family if "tiny" in str(model.preset) else model.preset for model in models)
    show([f"{name}, {kind}" for name, kind in zip(names, kinds, strict=True)], results)
    memory, time = ([abs(getattr(it, error)) for it in results] for error in ("memory_error", "time_error"))
    print()
    return {
        f"Memory: {statistics.median(memory):.1%} off in the median, {max(memory):.1%} at worst": max(memory)
        <= MOST_MEMORY_ERROR,
        f"Step time: {statistics.median(time):.1%} off in the median": statistics.median(time)
        <= MOST_MEDIAN_TIME_ERROR,
        f"Step time: {max(time):.1%} off at worst": max(time) <= MOST_TIME_ERROR,
        f"{sum(it.fits for it in results)} of the {count} layouts fit": all(it.fits for it in results),
    }


def top_ten(case: str) -> list[str]:
    preset, gpus = case.split(":")
    rows = planner.plan(load_config(f"model.preset={preset}"), int(gpus), top=10).rows
    return [
        f"{row.config.mesh} model.preset={preset} {row.command.split(f'--mesh {row.config.mesh} ')[1]}" for row in rows
    ]


def check_pick(case: str, keep: Path | None) -> dict[str, bool]:
    results = [compared(arguments, keep) for arguments in top_ten(case)]
    show([f"{case} #{rank}" for rank in range(1, len(results) + 1)], results)
    share = min(it.seconds for it in results if it.fits or it is results[0]) / results[0].seconds
    print()
    return {
        f"{case}: the pick reaches {share:.1%} of the best of the top ten": share >= LEAST_SHARE_OF_THE_BEST,
        f"{case}: the pick needs {results[0].gib:.1f} GiB": results[0].fits,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument("--layouts", type=int, default=30)
    parser.add_argument("--picks", nargs="*", default=PICKS, metavar="PRESET:GPUS")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="reuse compiled results; empty it when the step changes"
    )
    args = parser.parse_args()
    devices.simulate(1)
    met = check_layouts(args.seed, args.layouts, args.keep) if args.layouts else {}
    for case in args.picks:
        met |= check_pick(case, args.keep)
    print(*(f"{finding}{'' if holds else ': MISSED'}." for finding, holds in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
