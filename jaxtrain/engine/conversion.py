"""`convert`: from a run's folder to a Hugging Face folder. JAX is imported late, so that `--help` stays quick."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.checkpoints.export_folder import check_is_free
from jaxtrain.checkpoints.folders import FROZEN, TOKENIZER, Checkpoint, Notify, find_checkpoint, to_stderr
from jaxtrain.config.huggingface import model_type_of
from jaxtrain.errors import InputError
from jaxtrain.paths import local_folder

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer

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
) -> int:
    """Writes the run's latest whole checkpoint, or that of `step`, to the new folder `out`. Returns the step."""
    out = local_folder(out, "--out")
    if dtype not in DTYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(DTYPES)}.")
    if not 0 < shard_gb < math.inf:
        raise InputError(f"--shard-gb {shard_gb} must be a number above 0, such as 4.")
    check_is_free(out)
    # Reading every file can take minutes, so a model that cannot be exported is refused first.
    model_type_of(find_checkpoint(run, step, notify=lambda message: None, verify=False).config.model)
    unneeded = [FROZEN] * adapter + [TOKENIZER] * bool(tokenizer)
    checkpoint = find_checkpoint(run, step, notify=notify, unchecked=unneeded)
    from jaxtrain.checkpoints.export import export, export_adapters
    from jaxtrain.data import load_tokenizer

    trained_with = load_tokenizer(checkpoint.choose_tokenizer(tokenizer, notify))
    if not adapter:
        export(checkpoint, trained_with, out, dtype, int(shard_gb * 1e9), notify)
        return checkpoint.step
    export_adapters(checkpoint, trained_with, out, dtype)
    for warning in _what_adapters_lack(checkpoint, trained_with):
        notify(f"warning: {warning} Without --adapter, the export is whole.")
    return checkpoint.step


def _what_adapters_lack(checkpoint: Checkpoint, tokenizer: "Tokenizer") -> Iterator[str]:
    """PEFT takes all but the adapters from the base model's folder."""
    from jaxtrain.checkpoints.trained_tokenizer import as_trained, named_stop_ids, stop_ids
    from jaxtrain.huggingface.adapters import is_on_origin

    config, origin = checkpoint.config, checkpoint.manifest["origin"]
    if not is_on_origin(config, origin):
        yield "the adapters belong on the weights that this run started from, so they name no published model."
    elif config.model.vocab > origin["config"].get("vocab_size", math.inf):
        yield f"the base model lacks the rows of the tokens that model.vocab={config.model.vocab} added."
    tokenizer = as_trained(checkpoint, tokenizer)
    if origin and set(tokenizer.reply_end_ids) - set(named_stop_ids(origin)):
        yield (
            "the base model does not stop where the trained replies end. In transformers, give `generate` "
            f"eos_token_id={stop_ids(tokenizer, origin)}."
        )
