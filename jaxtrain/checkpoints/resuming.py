"""What may differ between a checkpoint and the run that loads it. Each difference is announced or refused."""

import contextlib
import json
import os
from collections.abc import Collection
from typing import Any

from jaxtrain.checkpoints.folders import Checkpoint, find_checkpoint
from jaxtrain.checkpoints.store import Store
from jaxtrain.config import Config
from jaxtrain.config.load import with_values
from jaxtrain.errors import InputError
from jaxtrain.objectives.registry import find_objective
from jaxtrain.settings.checkpoint import CheckpointConfig
from jaxtrain.settings.model import ADJUSTABLE_KEYS, NAMING_KEYS
from jaxtrain.settings.section import by_dotted_key

# These decide which samples a position in the data stands for.
_ORDER_KEYS = ("data.seq_len", "data.packing", "train.seed", "train.objective")
# The data and the first weights are compared by content, so the paths to them may change.
_MODEL_KEYS_FREE_ON_RESUME = (*NAMING_KEYS, "balance_loss", "balance_over", "router_z_loss", "balance_bias_rate")

# Their defaults follow the data or the devices, or have changed since a release. If the user leaves one unset, a run
# under way keeps the value that it has.
KEPT_KEYS = (
    *("data.seq_len", "train.precision", "lora.tokens", "model.separate_runs"),
    *("model.balance_loss", "model.router_z_loss", "model.balance_bias_rate", "model.mtp_layers", "model.mtp_weight"),
)

Changes = dict[str, tuple[Any, Any]]


def newest_manifest(store: Store) -> dict[str, Any] | None:
    """A quick look at a run, which checks no array. Whatever is wrong there is reported when the run is opened."""
    with contextlib.suppress(InputError, OSError):
        return find_checkpoint(store, notify=lambda message: None, verify=False, fall_back=True).manifest
    return None


def with_kept_values(config: Config, saved: Config, keys: Collection[str] = KEPT_KEYS) -> Config:
    before, now = _flatten(saved), _flatten(config)
    shared = (key for key in keys if key in before and key in now)  # Some are keys of one family.
    return with_values(config, {key: before[key] for key in shared if config.leaves_open(key)})


def changes_between(saved: Config, current: Config) -> Changes:
    """The saved and the current value of each key that differs."""
    before, after = _flatten(saved), _flatten(current)
    return {key: (before.get(key), after[key]) for key in after if before.get(key) != after[key]}


def _flatten(config: Config) -> dict[str, Any]:
    return by_dotted_key(config.model_dump(mode="json"))


def describe(changes: Changes) -> str:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return "; ".join(f"{key} was {shown(old)} and is now {shown(new)}" for key, (old, new) in changes.items())


def _model_changes(changes: Changes, free: Any) -> Changes:
    return {key: pair for key, pair in changes.items() if key.startswith("model.") and key[6:] not in free}


def _describe_tuning(changes: Changes) -> str:
    return describe({key: pair for key, pair in changes.items() if key.startswith(("lora.", "train.freeze"))})


def refusal(checkpoint: Checkpoint, cause: str, *, can_branch: bool = True, branch_needs: str = "") -> InputError:
    run = checkpoint.store.home
    branch = f" To go on from its weights there, add checkpoint.load={run}{branch_needs}." if can_branch else ""
    return InputError(
        f"{run} holds a run at step {checkpoint.step} that this one cannot resume: {cause.rstrip('.')}. Restore the "
        f"settings of {run / 'config.yaml'}, or {checkpoint.store.elsewhere}.{branch}"
    )


def check_resume(checkpoint: Checkpoint, config: Config) -> Changes:
    """Refuses settings that would make it another run, and returns the changes that apply from here on."""
    changes = changes_between(checkpoint.config, config)
    if architecture := _model_changes(changes, ADJUSTABLE_KEYS):
        raise refusal(checkpoint, describe(architecture), can_branch=False)
    windows = [each.model.sliding_window or config.data.seq_len for each in (checkpoint.config, config)]
    is_idle = min(windows) >= config.data.seq_len and not config.model.local_rope_base
    idle_keys = ("sliding_window", "global_layers") if is_idle else ()
    refused = _model_changes(changes, _MODEL_KEYS_FREE_ON_RESUME + idle_keys)
    fixed = *_ORDER_KEYS, "optimizer.name", *find_objective(config.train.objective).fixed_keys
    refused |= {key: changes[key] for key in fixed if key in changes}
    if refused:
        raise refusal(checkpoint, describe(refused))
    if checkpoint.config.tuning != config.tuning:
        raise refusal(checkpoint, _describe_tuning(changes), branch_needs=" checkpoint.load_optimizer=false")
    before, now = checkpoint.config.checkpoint, config.checkpoint
    # A branch has taken what it needs from its parent, so it may stop naming it; it may not name another.
    if now.load:
        keys = ["checkpoint.load_optimizer"] if _load_the_same(before, now) else ["checkpoint.load"]
        if refused := {key: changes[key] for key in keys if key in changes}:
            cause = f"{describe(refused)}, but a branch starts only in a new folder (checkpoint.load=null resumes)"
            raise refusal(checkpoint, cause, can_branch=False)
    return changes


def _load_the_same(before: CheckpointConfig, now: CheckpointConfig) -> bool:
    """The same words, though the working folder may have changed, or the same place in other words."""
    if not (before.load and now.load):
        return False
    with contextlib.suppress(InputError):
        return os.path.normpath(before.load) == os.path.normpath(now.load) or before.load_from() == now.load_from()
    return False


def _optimizer_mismatch(checkpoint: Checkpoint, own_code: dict[str, Any], untrained: Collection[str]) -> str | None:
    """Why the saved state is not one that this run's optimizer can go on from."""
    before, now = checkpoint.own_code.get("optimizer_state"), own_code.get("optimizer_state")
    if before is None:
        built_in = f"it was trained with the built-in {checkpoint.config.optimizer.name}, and now optimizer= is given"
        return None if now is None else built_in
    if now is None:
        return "it was trained with a script's own optimizer, and now none is given to train() as optimizer="
    for key in before | now:
        is_unused = key not in now and any(f".{name}." in f"{key}." for name in untrained)
        if before.get(key) != now.get(key) and not is_unused:
            was, becomes = (state.get(key, "absent") for state in (before, now))
            return f"it was trained with another optimizer: {key} was {was} and is now {becomes}"
    return None


def check_own_code(checkpoint: Checkpoint, own_code: dict[str, Any], untrained: Collection[str]) -> list[str]:
    """Refuses a resume that lacks the user's code, and returns a warning for each part of it that has changed."""
    before, run = checkpoint.own_code, checkpoint.store.home
    cause, branch = _optimizer_mismatch(checkpoint, own_code, untrained), " checkpoint.load_optimizer=false"
    if not cause and "loss" in before and "loss" not in own_code:
        cause, branch = "it was trained with a script's own loss, and now none is given to train() as loss=", ""
    if not cause and "objective" in before and "objective" not in own_code:
        name, file = checkpoint.config.train.objective, before["objective"]["import"]
        cause, branch = f"it was trained with your own train.objective={name}, which needs --import {file}", ""
    if cause:
        raise InputError(
            f"{run} holds a run at step {checkpoint.step} that this one cannot resume: {cause}. Start it as before, or "
            f"{checkpoint.store.elsewhere}. To go on from its weights there, add checkpoint.load={run}{branch}."
        )
    return [
        f"warning: the {part} is not the one that trained step {checkpoint.step}, or JAX traces it differently now. "
        f"It applies from step {checkpoint.step + 1}."
        for part in ("optimizer", "loss", "objective")
        if before.get(part) != own_code.get(part)
    ]


def check_same_model(checkpoint: Checkpoint, config: Config) -> None:
    changes, run = changes_between(checkpoint.config, config), checkpoint.store.home
    if architecture := _model_changes(changes, ADJUSTABLE_KEYS):
        raise InputError(
            f"checkpoint.load={config.checkpoint.load} holds another model: {describe(architecture)}. Start from its "
            f"settings, by giving {run / 'config.yaml'} before the others."
        )


def check_branch(checkpoint: Checkpoint, config: Config, own_code: dict[str, Any], untrained: Collection[str]) -> None:
    """Refuses another model, and an optimizer's state that this run is to load but cannot use."""
    check_same_model(checkpoint, config)
    if not config.checkpoint.load_optimizer:
        return
    changes = changes_between(checkpoint.config, config)
    if "optimizer.name" in changes:
        held = f"the state of {checkpoint.config.optimizer.name}, not of optimizer.name={config.optimizer.name}"
    elif checkpoint.config.tuning != config.tuning:
        held = f"the optimizer's state of other weights: {_describe_tuning(changes)}"
    elif mismatch := _optimizer_mismatch(checkpoint, own_code, untrained):
        held = f"no state for this optimizer: {mismatch}"
    else:
        return
    raise InputError(
        f"checkpoint.load={config.checkpoint.load} holds {held}. checkpoint.load_optimizer=false would work."
    )
