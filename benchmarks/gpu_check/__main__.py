"""Check jaxtrain's kernels and measure its speed on one GPU. See README.md in this folder.

python -m benchmarks.gpu_check                                  every part
python -m benchmarks.gpu_check --wheels wheels train kernels    two parts, on an offline machine
python -m benchmarks.gpu_check step train.micro_batch=8         with a setting for the models that are timed
"""

# Until the wheels are installed, this process may lack any of jaxtrain's dependencies.
import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.parts import PARTS, SECONDS_A_PART
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Runner
from jaxtrain.errors import InputError, suggest


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="PART | KEY=VALUE", help=", ".join(PARTS))
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="wheels of the packages that this machine lacks")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="runs/gpu-check.json, or runs/gpu-rehearsal.json")
    parser.add_argument("--limit", type=int, default=SECONDS_A_PART, metavar="SECONDS", help="a part (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes on the CPU")
    args = parser.parse_intermixed_args(argv)
    args.changes = [word for word in args.words if "=" in word]
    args.parts = list(dict.fromkeys(word for word in args.words if "=" not in word)) or list(PARTS)
    args.out = args.out or Path("runs", "gpu-rehearsal.json" if args.rehearse else "gpu-check.json")
    for name in set(args.parts) - PARTS.keys():
        parser.error(f"{name} is not a part. {suggest(name, PARTS)}")
    if args.limit < 1:
        parser.error("--limit must be at least 1.")
    return args


def check(args: argparse.Namespace, scratch: Path) -> bool:
    report = Report(args.out)
    warnings = wheels.install(args.wheels, scratch / "packages")
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    runner = Runner(report, scratch, args.rehearse, args.changes)
    machine = runner.describe_machine() | {"warnings": warnings}
    print(f"Checking on the {machine['device']}, with JAX {machine['packages']['jax']}.", flush=True)
    passed = {name: runner.run_part(name, PARTS[name], args.limit, machine) for name in args.parts}
    verdicts = ", ".join(f"{name} {'passed' if ok else 'FAILED'}" for name, ok in passed.items())
    print(f"\n{verdicts}. The results are in {args.out}.")
    return all(passed.values())


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            return 0 if check(args, Path(scratch)) else 1
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    # Leaving by an exception ends the job in hand, which would otherwise keep the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
