"""Export a checkpoint, with its tokenizer and chat template, for transformers."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.checkpoints.export_folder import check_is_free
from jaxtrain.checkpoints.folders import ARRAYS, FROZEN, TOKENIZER, Checkpoint, find_checkpoint
from jaxtrain.cli import command, command_parser
from jaxtrain.errors import InputError
from jaxtrain.files.paths import local_folder
from jaxtrain.huggingface.architectures import model_type_of
from jaxtrain.job import user_code
from jaxtrain.text import Notify, to_stderr

DTYPES = ("fp32", "bf16", "fp16")


def convert(
    run: str | Path,
    out: str | Path,
    step: int | None = None,
    *,
    dtype: str = "fp32",
    shard_gb: float = 4.0,
    tokenizer: str | None = None,
    notify: Notify = to_stderr,
    adapter: bool = False,
    allow_rounding: bool = False,
) -> int:
    """Writes the run's latest whole checkpoint, or that of `step`, to the new folder `out`. Returns the step."""
    out = local_folder(out, "--out")
    if dtype not in DTYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(DTYPES)}.")
    if not 0 < shard_gb < math.inf:
        raise InputError(f"--shard-gb {shard_gb} must be a number above 0, such as 4.")
    check_is_free(out)
    # Reading every file can take minutes, so a model that cannot be exported is refused first.
    likely = find_checkpoint(run, step, notify=lambda message: None, verify=False)
    model_type_of(likely.config.model, (likely.manifest["origin"] or {}).get("config"))
    # JAX is imported late, so that `--help` and a refusal stay quick.
    from jaxtrain.checkpoints.adapter_sums import with_whole_adapters
    from jaxtrain.checkpoints.export import export, export_adapters
    from jaxtrain.data import load_tokenizer

    unneeded = [FROZEN] * adapter + [TOKENIZER] * bool(tokenizer)
    checkpoint = None
    if adapter:
        checkpoint = with_whole_adapters(find_checkpoint(run, step, notify=notify, unchecked=[ARRAYS, *unneeded]))
    checkpoint = checkpoint or find_checkpoint(run, step, notify=notify, unchecked=unneeded)
    trained_with = load_tokenizer(checkpoint.choose_tokenizer(tokenizer, notify))
    if adapter:
        export_adapters(checkpoint, trained_with, out, dtype, notify)
        return checkpoint.step
    if dtype != "fp32":
        _check_rounding(checkpoint, dtype, allow_rounding, notify)
    export(checkpoint, trained_with, out, dtype, int(shard_gb * 1e9), notify)
    return checkpoint.step


def _check_rounding(checkpoint: Checkpoint, dtype: str, is_allowed: bool, notify: Notify) -> None:
    from jaxtrain.checkpoints import export, rounding

    config = checkpoint.config
    if not (checkpoint.manifest["origin"] or checkpoint.manifest.get("start") or config.checkpoint.load):
        return  # From scratch, the weights are the update.
    share = rounding.surviving_share(checkpoint, export.DTYPES[dtype])
    if share is None:
        problem = f"this run's first weights are unknown, so --dtype {dtype} may lose much of what it changed"
    else:
        problem = f"--dtype {dtype} keeps {share:.0%} of what this run changed in the weights"
    if not is_allowed and (share is None or share < rounding.LEAST_SHARE):
        adapters = " So does --adapter." * bool(config.lora.rank)
        raise InputError(f"{problem}. --dtype fp32 keeps it all.{adapters} --allow-rounding exports it anyway.")
    notify(f"{problem[0].upper()}{problem[1:]}.")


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
    options = vars(parser.parse_args(argv))
    user_code.import_all(options.pop("imports"))
    print(f"Exported step {convert(**options)} to {options['out']}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
