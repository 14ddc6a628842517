"""Export a checkpoint, with its tokenizer and chat template, for transformers."""

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.checkpoints.export_folder import check_is_free
from jaxtrain.checkpoints.folders import ARRAYS, FROZEN, TOKENIZER, find_checkpoint
from jaxtrain.cli import command, command_parser
from jaxtrain.errors import InputError
from jaxtrain.files.paths import local_folder
from jaxtrain.huggingface.architectures import model_type_of
from jaxtrain.job import user_code
from jaxtrain.text import Notify, to_stderr

if TYPE_CHECKING:
    from jaxtrain.checkpoints.averages import ChosenWeights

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
    average: Sequence[int] = (),
    ema: bool = False,
) -> int:
    """Writes the run's latest whole checkpoint, or that of `step`, to the new folder `out`. Returns the step.

    With `average`, it writes the mean over those steps' checkpoints. With `ema`, it takes the running average.
    """
    out = local_folder(out, "--out")
    if dtype not in DTYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(DTYPES)}.")
    if not 0 < shard_gb < math.inf:
        raise InputError(f"--shard-gb {shard_gb} must be a number above 0, such as 4.")
    steps = _steps_to_average(average, step, adapter)
    earlier, step = steps[:-1], max(steps, default=step)
    check_is_free(out)
    # Reading every file can take minutes, so a model that cannot be exported is refused first.
    likely = find_checkpoint(run, step, notify=lambda message: None, verify=False)
    for each in [*(find_checkpoint(run, it, notify=lambda message: None, verify=False) for it in earlier), likely]:
        if ema and not each.config.optimizer.ema:
            raise InputError(
                f"{each.folder} holds no running average, since it was trained without optimizer.ema. Drop --ema; "
                "--average takes the mean of checkpoints."
            )
    model_type_of(likely.config.model, (likely.manifest["origin"] or {}).get("config"))
    # JAX is imported late, so that `--help` and a refusal stay quick.
    from jaxtrain.checkpoints.adapter_sums import with_whole_adapters
    from jaxtrain.checkpoints.averages import ChosenWeights
    from jaxtrain.checkpoints.export import export, export_adapters
    from jaxtrain.data import load_tokenizer

    unneeded = [FROZEN] * adapter + [TOKENIZER] * bool(tokenizer)
    checkpoint = None
    if adapter and not ema:
        checkpoint = with_whole_adapters(find_checkpoint(run, step, notify=notify, unchecked=[ARRAYS, *unneeded]))
    checkpoint = checkpoint or find_checkpoint(run, step, notify=notify, unchecked=unneeded)
    trained_with = load_tokenizer(checkpoint.choose_tokenizer(tokenizer, notify))
    weights = ChosenWeights(
        checkpoint, [find_checkpoint(run, it, notify=notify, unchecked=[TOKENIZER]) for it in earlier], ema
    )
    if adapter:
        export_adapters(weights, trained_with, out, dtype, notify)
        return checkpoint.step
    if dtype != "fp32":
        _check_rounding(weights, dtype, allow_rounding, notify)
    export(weights, trained_with, out, dtype, int(shard_gb * 1e9), notify)
    return checkpoint.step


def _steps_to_average(steps: Sequence[int], step: int | None, adapter: bool) -> list[int]:
    if steps and step is not None:
        raise InputError("--average and --step each choose the checkpoints. Leave one out.")
    if len(steps) > 1 and adapter:
        raise InputError("a mean of adapters is no adapter of the same rank. Drop --adapter to export it merged in.")
    if len(set(steps)) < len(steps):
        raise InputError(
            f"--average names a step twice. --average {','.join(map(str, sorted(set(steps))))} would work."
        )
    return sorted(steps)


def _read_steps(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r" *[0-9]{1,18} *(, *[0-9]{1,18} *)*", text):
        raise InputError(f"--average {text} is not a list of steps. --average 100,200,300 would work.")
    return list(map(int, text.split(","))) if text else []


def _check_rounding(weights: "ChosenWeights", dtype: str, is_allowed: bool, notify: Notify) -> None:
    from jaxtrain.checkpoints import export, rounding

    checkpoint = weights.checkpoint
    config = checkpoint.config
    if not (checkpoint.manifest["origin"] or checkpoint.manifest.get("start") or config.checkpoint.load):
        return  # From scratch, the weights are the update.
    share = rounding.surviving_share(weights, export.DTYPES[dtype])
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
    parser.add_argument("--average", metavar="STEPS", help="export the mean of these checkpoints, as 100,200,300")
    parser.add_argument("--ema", action="store_true", help="export the running average that optimizer.ema keeps")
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
    options["average"] = steps = _read_steps(options["average"])
    last = convert(**options)
    what = f"the mean of steps {', '.join(map(str, sorted(steps)))}" if len(steps) > 1 else f"step {last}"
    print(f"Exported {what}{' (the running average)' * options['ema']} to {options['out']}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
