"""Train a language model. The same command again resumes from the run folder."""

import signal
import sys
from collections.abc import Sequence

from jaxtrain.cli import command, config_from, run_parser
from jaxtrain.errors import InputError
from jaxtrain.job import exits, user_code


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("train", __doc__)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: one under runs/, named by the settings)")
    exits.add_process_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.out == "":
        raise InputError("--out is empty. Name a folder, such as runs/first.")
    process = exits.process_from(args)
    try:
        with exits.failing_as(process):
            user_code.import_all(args.imports)
            config = config_from(args)
            from jaxtrain.engine.loop import train

            summary = train(config, args.out, args.platform, process)
    except (MemoryError, OSError, RuntimeError) as error:
        if not (cause := exits.explain(error)):
            raise
        print(f"error: {cause}", file=sys.stderr)
        return 1
    if summary.status == "diverged":
        if process.rank == 0:
            print(
                f"error: the gradient was not finite for {config.train.max_skipped_steps} steps in a row "
                "(train.max_skipped_steps). The checkpoints from before are untouched. "
                "Go on from one with a lower optimizer.lr, or in bf16 if this run is in fp16.",
                file=sys.stderr,
            )
        return exits.DIVERGED
    if summary.status == "stopped":
        return exits.INTERRUPTED if summary.signal == signal.SIGINT else exits.TERMINATED
    return 0


if __name__ == "__main__":
    sys.exit(main())
