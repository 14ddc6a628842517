"""Export a checkpoint, with its tokenizer and chat template, for transformers."""

import sys
from collections.abc import Sequence

from jaxtrain.cli import command, command_parser
from jaxtrain.engine.conversion import DTYPES, convert
from jaxtrain.job import user_code

__all__ = ["convert", "main"]


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("convert", __doc__)
    parser.add_argument("run", metavar="RUN_DIR", help="the --out folder of a run")
    parser.add_argument("--step", type=int, help="the checkpoint to export (default: the latest)")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder for the model")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="fp32", help="of the weights (default: fp32, which is exact)"
    )
    parser.add_argument("--shard-gb", type=float, default=4.0, help="the largest safetensors file (default: 4)")
    parser.add_argument("--tokenizer", help="a file, folder or name, in place of the run's own")
    parser.add_argument("--adapter", action="store_true", help="only the LoRA weights, for PEFT (default: merged in)")
    parser.add_argument(
        "--allow-rounding", action="store_true", help="export even if --dtype loses much of what the run learnt"
    )
    args = parser.parse_args(argv)
    user_code.import_all(args.imports)
    step = convert(
        args.run,
        args.out,
        args.step,
        dtype=args.dtype,
        shard_gb=args.shard_gb,
        tokenizer=args.tokenizer,
        adapter=args.adapter,
        allow_rounding=args.allow_rounding,
    )
    print(f"Exported step {step} to {args.out}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
