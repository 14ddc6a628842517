"""Rank the layouts that fit a model on a cluster, or fit and test a cluster profile against measured runs."""

import argparse
import json
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, config_from, run_parser
from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.job import user_code
from jaxtrain.text import to_stderr

# What each mode has no use for.
UNUSED = {
    "--calibrate": ("run", "mesh", "platform", "gpus", "top", "compile", "fit"),
    "--predict": ("run", "mesh", "platform", "gpus", "top", "compile", "fit", "out"),
    "a search": ("out", "trainer", "platform", "encoding"),
    "--fit": ("out", "trainer", "platform"),
}


def _parser() -> argparse.ArgumentParser:
    parser = run_parser("plan", __doc__)
    parser.add_argument(
        "--gpus", metavar="N", help="a count; or, to compare counts, a list (8,64,512), a range (8-1024) or nothing"
    )
    parser.add_argument(
        "--cluster",
        metavar="NAME_OR_FILE",
        help="a built-in profile, such as a100 or b200, or a YAML file (default: h100)",
    )
    parser.add_argument("--top", type=int, metavar="K", help="layouts to show (default: 5)")
    parser.add_argument(
        "--compile",
        type=int,
        metavar="N",
        help="compile the best N layouts for the GPU, and rank them by that estimate",
    )
    parser.add_argument("--fit", metavar="SWEEP_DIR", help="take the rate and the batch from this scaling ladder")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--calibrate", metavar="RUNS.csv", help="fit the cluster's profile to these runs")
    mode.add_argument("--predict", metavar="RUNS.csv", help="print these runs again with predictions added")
    parser.add_argument("--out", metavar="FILE", help="where --calibrate writes the profile")
    parser.add_argument(
        "--trainer",
        metavar="NAME",
        help="whose runs the CSV holds: jaxtrain or nanotron (default: told from its columns)",
    )
    parser.add_argument("--encoding", help="of a CSV with no byte-order mark, such as windows-1252 (default: utf-8)")
    return parser


@command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    mode = "--calibrate" if args.calibrate is not None else "--predict" if args.predict is not None else "a search"
    for name in UNUSED["--fit" if args.fit is not None and mode == "a search" else mode]:
        if getattr(args, name) not in (None, []):
            unused = args.run[0] if name == "run" else f"--{name}"
            raise InputError(f"{unused} has no effect with {mode}. Leave it out.")
    if mode == "--calibrate" and not args.out:
        raise InputError("--calibrate needs a file for the profile. --out cluster.yaml would work.")
    user_code.import_all(args.imports)

    from jaxtrain import planner
    from jaxtrain.engine import planning
    from jaxtrain.engine.running.settling import with_planned_length

    if mode == "--calibrate":
        answer = planning.calibrate(args.calibrate, args.out, args.cluster, args.trainer, args.encoding or UTF8)
    elif mode == "--predict":
        answer = planning.predict(args.predict, args.cluster, args.trainer, args.encoding or UTF8)
    else:
        options = {name: getattr(args, name) for name in ("mesh", "gpus", "cluster", "top", "imports")}
        given = config_from(args).for_platform("gpu")
        options["fit"] = None if args.fit is None else planner.fit_ladder(args.fit, args.encoding or UTF8)
        config = with_planned_length(given, to_stderr)
        run = args.run + [f"data.seq_len={config.data.seq_len}"] * (config != given)
        answer = planning.search(config, run, compiled=args.compile, **options)
    print(json.dumps(answer.document, indent=2) if args.json else answer.text)
    if answer.remark:
        to_stderr(answer.remark)
    return 0 if answer.found else 1


if __name__ == "__main__":
    sys.exit(main())
