"""Compile a run's step without allocating it, and show its shardings, memory, collectives and schedule."""

import json
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, config_from, run_parser
from jaxtrain.config import resolve
from jaxtrain.errors import InputError
from jaxtrain.job import user_code


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("explain", __doc__)
    parser.add_argument(
        "--target",
        choices=["h100", "h200", "a100", "b200"],
        help="compile for this GPU, which need not be present, and estimate the step's time",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    args = parser.parse_intermixed_args(argv)
    user_code.import_all(args.imports)
    config = config_from(args)
    if config.mesh.auto:
        raise InputError("explain has no devices for --mesh auto to fill. `jaxtrain plan --gpus N` names the mesh.")
    if args.platform not in (None, "cpu"):
        raise InputError(f"explain uses no device, so --platform {args.platform} has no effect. Try --target h100.")
    config = resolve(config.for_platform("gpu" if args.target else "cpu"))

    from jaxtrain.engine.explanation import explain

    explanation = explain(config, args.target)
    print(json.dumps(explanation.to_json(), indent=2) if args.json else explanation)
    return 0


if __name__ == "__main__":
    sys.exit(main())
