"""Settles what a run's settings leave open, and opens its data.

New defaults and refusals are for new runs. A run under way keeps what it has saved: see `resuming.KEPT_KEYS`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints import resuming, run_folder
from jaxtrain.checkpoints.branching import Branch
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.checkpoints.store import Store
from jaxtrain.config import Config, read_saved_config
from jaxtrain.config.load import with_values
from jaxtrain.data import EvalData, Sources, TrainingData, open_eval_data, open_training_data
from jaxtrain.data.loader import admission
from jaxtrain.data.loader.fingerprints import Fingerprint, rows_version
from jaxtrain.data.loader.row_length import fitting_length
from jaxtrain.data.loader.rows import ROWS_VERSION
from jaxtrain.data.loader.sources import is_quick_to_open, tokenizer_notes
from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home, real_path
from jaxtrain.job.team import ALONE, Team
from jaxtrain.settings.data import DataConfig
from jaxtrain.settings.number_ranges import members, ranges_of, spelled
from jaxtrain.text import Notify

DefaultFolder = Callable[[Config, Config, Fingerprint], Path]
"""From the settings as given, the resolved ones and the data's fingerprint to `runs/MODEL-HASH`."""
# These only allow the data to be read. Adding one to a refused command must lead to the same run.
_NO_PART_OF_THE_NAME = ("encoding", "accept_dropped")


@dataclasses.dataclass(frozen=True)
class Settled:
    given: Config
    """The settings as given, with the values that were settled."""
    config: Config
    """The same, resolved for the devices."""
    folder: Path
    data: TrainingData
    held_out: dict[str, EvalData]


def settle(
    given: Config, config: Config, out: str | Path | None, default_folder: DefaultFolder, notify: Notify
) -> Settled:
    """`config` is what `devices.start` made of `given`. Every process makes this call."""
    import jax

    from jaxtrain.engine.starting import elasticity
    from jaxtrain.job import coordination
    from jaxtrain.parallel.one_rule.packing_check import check_documents_stay_apart

    team, sources = coordination.all_processes(), Sources(config)

    def named(fingerprint: Fingerprint) -> Path:
        defaults = {key: DataConfig.model_fields[key].default for key in _NO_PART_OF_THE_NAME}
        resolved = config.replace(data=defaults, train={"precision": given.train.precision})
        return default_folder(given.replace(data=defaults), resolved, fingerprint)

    team.on_first(lambda: _refuse_early(config, lambda: [expand_home(out)] if out else _of_same_model(named({}))))
    if out:
        folder = expand_home(out)
    else:
        with coordination.failing_together():
            fingerprint = _fingerprint_as_given(config, sources)
        folder = Path(team.on_first(lambda: str(_folder_named(config, fingerprint, named))))
    saved = team.on_first(lambda: _saved_in(folder, config))
    started = given.with_value("train.precision", config.train.precision)
    with coordination.failing_together():
        if saved:
            settled = _as_saved(started.with_unset(given.unset), read_saved_config(saved["config"]), sources)
        else:
            check_documents_stay_apart(config)
            settled = settle_new_run(started, sources, notify)
    if not saved:
        settled = _with_trained_tokens(settled, sources, real_path(folder), team, notify)
    with coordination.failing_together():
        if settled != started:
            config = elasticity.fitted(settled, config.mesh.devices, jax.devices()[0], notify)
        version = rows_version(saved["data"]) if saved else ROWS_VERSION
        data, held_out = open_training_data(config, sources, version), open_eval_data(config, sources, version)
    return Settled(settled, config, folder, data, held_out)


def settle_new_run(config: Config, sources: Sources, notify: Notify) -> Config:
    """With the defaults that follow from the data. Raises if the data is not what a run should train on."""
    _check_is_named(config)
    if parent := _parent_of(config):  # These decide which weights there are.
        config = resuming.with_kept_values(config, parent, ["model.separate_runs", "model.mtp_layers"])
    opened = sources.train + sources.eval
    admission.check_sources(config, sources, opened)
    admission.check_nothing_held_out_trains(config, sources)
    admission.check_template_is_adapters(config, sources)
    return _with_length(config, fitting_length(config, opened, "data.seq_len" in config.unset), notify)


def _with_trained_tokens(config: Config, sources: Sources, folder: Path, team: Team, notify: Notify) -> Config:
    from jaxtrain.engine.running.untrained_tokens import check_added_rows_train, tokens_to_train

    def choose() -> Any:
        if not config.checkpoint.load:
            return tokens_to_train(config, sources, None)
        branch = Branch(folder, Store.of_run(folder, config.checkpoint.store), config.checkpoint, ALONE)
        parent = branch.find_parent(lambda message: None, verify=False)
        resuming.check_same_model(parent, config)
        try:
            return tokens_to_train(config, sources, parent)
        except InputError:
            branch.find_parent(notify)  # Damage is the likely cause, and this names it.
            raise

    if config.lora.rank and config.lora.tokens != ():
        chosen = config.with_value("lora.tokens", team.on_first(choose))
        if config.leaves_open("lora.tokens"):
            config = chosen
        elif left_out := set(members(chosen.tuning.tokens)) - set(members(config.tuning.tokens)):
            ids = spelled(ranges_of(left_out))[:80]
            notify(f"warning: lora.tokens leaves out the untrained tokens {ids}. lora.tokens=null would train them.")
    if config.train.freeze:
        team.on_first(lambda: check_added_rows_train(config, sources))
    return config


def with_planned_length(config: Config, notify: Notify) -> Config:
    """For `plan`: the length that a run's rows would grow to, where the data is at hand and quick to read."""
    if "data.seq_len" not in config.unset or not config.data.train:
        return config
    with contextlib.suppress(InputError, OSError):  # A plan needs no data. The run reports what is wrong with it.
        if not all(is_quick_to_open(source, config) for source in config.data.train_sources + config.data.eval_sources):
            notify(f"This is for data.seq_len={config.data.seq_len}. Longer chats make it grow, as `preview` shows.")
            return config
        sources = Sources(config)
        return _with_length(config, fitting_length(config, sources.train + sources.eval, may_grow=True), notify)
    return config


def settle_evaluation(config: Config, may_grow: bool, notify: Notify) -> tuple[Config, dict[str, EvalData]]:
    """The same for `evaluate`, which may also measure what was trained on."""
    from jaxtrain.parallel.one_rule.packing_check import check_documents_stay_apart

    check_documents_stay_apart(config)
    sources = Sources(config)
    admission.check_tokenizer_is_named(config, config.data.eval_sources)
    opened = sources.eval + (sources.train if config.data.holdout else [])
    admission.check_sources(config, sources, opened)
    config = _with_length(config, fitting_length(config, opened, may_grow), notify)
    for note in tokenizer_notes(config, sources.tokenizer):
        notify(note)
    return config, open_eval_data(config, sources)


def _with_length(config: Config, seq_len: int, notify: Notify) -> Config:
    if seq_len == config.data.seq_len:
        return config
    if seq_len > config.data.seq_len:
        notify(f"The rows grow to data.seq_len={seq_len}, since shorter ones would cut chats or pairs.")
    return with_values(config, {"data.seq_len": seq_len})


def _as_saved(given: Config, saved: Config, sources: Sources) -> Config:
    """Only held-out data that the run did not have is checked. Its own is compared with the checkpoint's later."""
    config = resuming.with_kept_values(given, saved)
    if config.data.eval and config.data.eval != saved.data.eval:
        admission.check_sources(config, sources, sources.eval)
        admission.check_nothing_held_out_trains(config, sources)
        fitting_length(config, sources.eval, may_grow=False)
    return config


def _check_is_named(config: Config) -> None:
    admission.check_data_is_named(config, None if config.data.train else _parent_of(config))
    admission.check_tokenizer_is_named(config, config.data.train_sources + config.data.eval_sources)


def _parent_of(config: Config) -> Config | None:
    with contextlib.suppress(InputError):  # Opening the run reports it.
        if config.checkpoint.load:
            return find_checkpoint(*config.checkpoint.load_from(), notify=lambda message: None, verify=False).config
    return None


def _refuse_early(config: Config, possible_folders: Callable[[], list[Path]]) -> None:
    """Finding the default folder takes the tokens, which may take hours to make."""
    try:
        _check_is_named(config)
    except InputError:
        if not any(_saved_in(folder, config) for folder in possible_folders()):
            raise


def _of_same_model(folder: Path) -> list[Path]:
    """A default folder, and those beside it that differ from it in the hash."""
    return [folder, *sorted(folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*"))]


def _saved_in(folder: Path, config: Config) -> dict[str, Any] | None:
    """The `config` and the `data` of the newest checkpoint."""
    with contextlib.suppress(InputError, OSError):  # Opening the run reports it.
        store = run_folder.store_to_resume_from(
            real_path(folder), Store.of_run(real_path(folder), config.checkpoint.store)
        )
        if manifest := resuming.newest_manifest(store):
            return {key: manifest[key] for key in ("config", "data")}
    return None


def _fingerprint_as_given(config: Config, sources: Sources) -> Fingerprint:
    """Of the rows before anything is settled, so that a command names one folder whatever the release's defaults."""
    try:
        return open_training_data(config, sources, rows_version=1).fingerprint
    except InputError:
        if (seq_len := fitting_length(config, sources.train, "data.seq_len" in config.unset)) == config.data.seq_len:
            raise
        return open_training_data(config.replace(data={"seq_len": seq_len}), sources, rows_version=1).fingerprint


def _folder_named(config: Config, fingerprint: Fingerprint, named: Callable[[Fingerprint], Path]) -> Path:
    """If the files were misread for this command's earlier run, that run's, whose refusal then says what to do."""
    folder = named(fingerprint)
    return folder if folder.exists() else next(_begun_on_other_tokens(config, named), folder)


def _begun_on_other_tokens(config: Config, named: Callable[[Fingerprint], Path]) -> Iterator[Path]:
    for folder in _of_same_model(named({}))[1:]:
        saved = _saved_in(folder, config)
        if saved and rows_version(saved["data"]) < ROWS_VERSION and named(saved["data"]) == folder:
            yield folder
