"""Run a grid or list of configs, each as its own process, and collect DIR/results.csv.

The same command again continues where it stopped.
"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.cli import command, command_parser
from jaxtrain.job import user_code

EXAMPLE = """a sweep file:
  base: {model.preset: tiny, train.steps: 10, checkpoint.every: 0}
  gpus: 4
  timeout_s: 600
  grid:
    mesh.tp: [1, 2, 4]
    parallel.zero: [1, 3]"""


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("sweep", __doc__, epilog=EXAMPLE, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", metavar="SWEEP.yaml")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for results.csv and the trials")
    parser.add_argument("--slurm", action="store_true", help="submit the trials as Slurm arrays")
    parser.add_argument("--cluster", metavar="NAME_OR_FILE", help="add the planner's predictions for this cluster")
    parser.add_argument("--predict", action="store_true", help="only predict, and run nothing; needs --cluster")
    parser.add_argument("--retry", action="store_true", help="run again what crashed, timed out or ran out of memory")
    parser.add_argument("--dry-run", action="store_true", help="show what would be run or submitted")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], help="run on this kind of device")
    args = parser.parse_args(argv)

    from jaxtrain.experiments import display, sweep

    try:
        rows = sweep(**vars(args), notify=lambda line: print(display.printable(line), flush=True))
    except KeyboardInterrupt:
        print("Stopped. The same command continues the sweep.", file=sys.stderr)
        raise
    display.print_best(rows, args.predict)
    counts = display.count_outcomes(rows, args.predict)
    print(f"{Path(args.out) / 'results.csv'}: " + ", ".join(f"{count} {status}" for status, count in counts.items()))
    report = ["jaxtrain", "report", *user_code.flags(args.imports), args.out]
    print("For charts:", shlex.join([*report, "--out", str(Path(args.out) / "report.html")]))
    return 0 if args.predict or counts["ok"] or counts["pending"] else 1


if __name__ == "__main__":
    sys.exit(main())
