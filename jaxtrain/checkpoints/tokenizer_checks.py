"""Whether a run's tokenizer suits the weights that it starts from."""

import contextlib
from typing import Any

from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.config import Config
from jaxtrain.data import Tokenizer, TrainingData, load_tokenizer, tokenizer_spec
from jaxtrain.errors import InputError
from jaxtrain.settings.data import BYTES, SYNTHETIC

_SAMPLED_ROWS = 8


def record_of(config: Config, data: TrainingData) -> dict[str, Any]:
    """The manifest's `tokenizer`. Where bytes is only the default, `fits` says whether the data's ids can be bytes."""
    record: dict[str, Any] = {"stored": tokenizer_spec(config) != BYTES, "fingerprint": data.tokenizer.fingerprint}
    is_real = all(source.path != SYNTHETIC for source in config.data.train_sources)
    if is_real and not record["stored"] and not config.data.tokenizer:
        first = data.plan(1, data.start())
        ids = first.read(0, min(first.rows, _SAMPLED_ROWS))["inputs"]
        record["fits"] = bool(ids.max() < data.tokenizer.vocab_size)
    return record


def check_suits_checkpoint(checkpoint: Checkpoint, config: Config, tokenizer: Tokenizer, now: dict[str, Any]) -> None:
    """Another may be named if the ids keep their meaning, as in a base model's chat variant. `now` is its record."""
    then = checkpoint.manifest["tokenizer"]
    if then.get("fits") is False and now.get("fits") and now["fingerprint"] == then["fingerprint"]:
        raise InputError(
            f"{checkpoint.folder} was trained on ready-made ids that are not bytes, and this run's text would be read "
            "as bytes. Set data.tokenizer to the tokenizer that made them."
        )
    if then["fingerprint"] in tokenizer.fingerprints:
        return
    is_known = then["stored"] or then.get("fits") or checkpoint.config.data.tokenizer
    if config.data.tokenizer and not (is_known and tokenizer.ids_unlike(load_tokenizer(checkpoint.tokenizer_spec))):
        return
    # Not the checkpoint's own folder, which its run may delete.
    works = f"Set data.tokenizer to that one, or to a copy of {checkpoint.tokenizer_spec}"
    raise InputError(
        f"{checkpoint.folder} was trained with another tokenizer than {tokenizer_spec(config)}. "
        f"{works if then['stored'] else 'data.tokenizer=bytes would work'}."
    )


def check_suits_import(config: Config, tokenizer: Tokenizer) -> str | None:
    """Refuses tokens that the run adds without rows. Some published models lack rows for their own: that is a note."""
    model, tokens = config.model, tokenizer.vocab_size
    if tokenizer_spec(config) == BYTES or tokens <= model.vocab:
        return None
    gap = f"{tokenizer.name} has {tokens:,} tokens, but the model has rows for only {model.vocab:,}"
    with contextlib.suppress(InputError):  # It may have no tokenizer.
        if not config.data.tokenizer or tokens <= load_tokenizer(str(model.init_from)).vocab_size:
            return f"As in its source, the tokenizer of {gap}. model.vocab={tokens} adds the rest."
    raise InputError(f"data.tokenizer={gap}, so its export could not read them all. model.vocab={tokens} would work.")
