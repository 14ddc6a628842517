"""Compare a layout's loss and gradients with one device's, in fp32, on the run's first batch. Exit 1 on a mismatch."""

import json
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, config_from, run_parser
from jaxtrain.job import user_code
from jaxtrain.text import to_stderr


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("verify", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--memory-gib", type=float, metavar="GIB", help="shrink to fit this (default: the device's)")
    args = parser.parse_intermixed_args(argv)
    user_code.import_all(args.imports)
    config = config_from(args)

    from jaxtrain.engine import devices
    from jaxtrain.job import backend

    config = devices.start(config, args.platform)
    if config.train.precision != "fp32":
        to_stderr(f"Comparing in fp32: {config.train.precision}'s rounding would hide a mismatch.")

    import jax

    from jaxtrain.engine.verification import verify

    notify = to_stderr if jax.process_index() == 0 else lambda message: None
    verification = verify(config, backend.ordered(config), memory_gib=args.memory_gib, notify=notify)
    if jax.process_index() == 0:
        print(json.dumps(verification.to_json(), indent=2) if args.json else verification)
    return 0 if verification.ok else 1


if __name__ == "__main__":
    sys.exit(main())
