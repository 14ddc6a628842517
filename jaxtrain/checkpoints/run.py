"""A run's checkpoints as the training loop sees them: where it starts from, and saving as it goes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints import folders, ownership, resuming, rounding, run_folder, tokenizer_checks
from jaxtrain.checkpoints.arrays import check_folder_name, load_tree, load_weights, open_weight
from jaxtrain.checkpoints.branching import Branch
from jaxtrain.checkpoints.destination import Destination
from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.checkpoints.saver import Saver
from jaxtrain.checkpoints.store import Store, read_record, write_record
from jaxtrain.checkpoints.writer import CheckpointWriter
from jaxtrain.data import DataPosition, TrainingData, describe_difference
from jaxtrain.errors import InputError
from jaxtrain.families.registry import find_family
from jaxtrain.files.paths import local_folder
from jaxtrain.files.place import Holder
from jaxtrain.files.storage import place_of
from jaxtrain.files.writing.run_files import CONFIG, METRICS, RECORD
from jaxtrain.huggingface.architectures import as_exported, model_type_of, notes_on_export
from jaxtrain.huggingface.weights.origin import describe_origin, is_on_origin
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.huggingface.weights.tensor_names import TensorNames
from jaxtrain.job.coordination import all_processes
from jaxtrain.job.team import Team
from jaxtrain.step.program import StepProgram, TrainState
from jaxtrain.text import Notify, to_stderr


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """All that a run's future depends on, beside its state and its config. Python integers do not overflow."""

    step: int = 0
    """Steps done."""
    tokens: int = 0
    data_position: Any = None
    """As `DataPosition.to_json` gives it."""
    skipped_in_a_row: int = 0


@contextlib.contextmanager
def open_run(
    out: str | Path, program: StepProgram, data: TrainingData, notify: Notify = to_stderr
) -> Iterator["RunCheckpoints"]:
    """Locks the folder and decides where the run starts from. A run that is refused changes nothing in it.

    On leaving, waits for the last save, and raises OSError if that failed. Every process must make the same calls.
    """
    folder = local_folder(out, "--out", "and put the URL in checkpoint.store")
    team, settings = all_processes(), program.config.checkpoint
    store, notify = Store.of_run(folder, settings.store), notify if team.rank == 0 else lambda message: None
    if settings.saves:
        team.agree(lambda: check_folder_name(store.home))
    with Destination.held(Holder(folder, settings.lease_s, notify), folder, store, team) as destination:
        run = RunCheckpoints(destination, program, data, team, notify)
        try:
            yield run
            run._saver.finish()
        finally:
            # After an error the others may never come, but the lock must outlast this process's writing.
            run._writer.join()


class RunCheckpoints:
    """See `open_run`."""

    def __init__(
        self, destination: Destination, program: StepProgram, data: TrainingData, team: Team, notify: Notify
    ) -> None:
        self.folder, self.store = folder, store = destination.folder, destination.store
        self._program, self._config, self._data, self._team, self._notify = program, program.config, data, team, notify
        self._tokenizer_record = tokenizer_checks.record_of(self._config, data)
        self._writer = CheckpointWriter(destination, program, team, notify, self._tokenizer_files())
        self._untrained = set(program.layout.splits) - set(program.trained)
        self._source: Checkpoint | None = None
        self._with_optimizer = True
        self.bookmark = Bookmark(data_position=data.start().to_json())
        """Where the run starts from."""
        self._origin: dict[str, Any] | None = None
        self._start: rounding.Sample | None = None
        self._saver = Saver(self._writer)

        settings = self._config.checkpoint
        if settings.saves:
            run_folder.check_shared(store, team)
        if source := team.on_first(self._find_saved):
            self._plan_resume(Store(place_of(source[0]), source[1]))
        else:
            branch = Branch(folder, store, settings, team)
            if settings.load:
                self._plan_branch(branch.find_parent(notify))
            elif self._config.model.init_from:
                self._plan_import()
            team.on_first(self._start_afresh)
            self._source = branch.begin_at(self._source)
        if settings.saves and not self.bookmark.step:
            self._say_if_not_exportable()
        if settings.keep_every and not settings.saves:
            notify("checkpoint.every=0 saves nothing, so checkpoint.keep_every makes no milestones either.")
        if settings.store and not settings.saves:
            notify("checkpoint.every=0 saves nothing, in checkpoint.store either.")
        if not settings.load_optimizer and not settings.load:
            notify("checkpoint.load_optimizer=false has no effect without checkpoint.load.")
        if source:
            team.on_first(lambda: run_folder.write_config(folder, self._config))
            # The store may have lost a copy, or be a new one.
            team.on_first(lambda: run_folder.copy_to_store(folder, store))

    @property
    def saved_step(self) -> int | None:
        """The step of the newest whole checkpoint, as of the last `wait`."""
        return self._writer.saved_step

    @property
    def origin(self) -> dict[str, Any] | None:
        """What the run remembers of `model.init_from`."""
        return self._origin

    @property
    def failure(self) -> str | None:
        """Why the latest save wrote nothing, as of the last `wait`."""
        return self._writer.failure

    def check_can_save(self) -> None:
        """Raises InputError now if a save would fail. It is slow only in importing Orbax."""
        if self._config.checkpoint.saves:
            self._saver.check_can_save(range(self.bookmark.step + 1, self._data.total_steps() + 1))

    def restore(self) -> tuple[TrainState, Bookmark]:
        """Resumes, or else branches from `checkpoint.load`, or else imports `model.init_from`, or else seeds."""
        program, source = self._program, self._source
        if source is None:
            weights = import_weights(program) if self._config.model.init_from else None
            return program.init_state(weights), self.bookmark
        weights = load_weights(source, program)
        if not self._with_optimizer:
            return program.init_state(weights), self.bookmark
        before, now = source.config.train, self._config.train
        loss_scale, guard, ranges = program.init_safeguards()
        if before.precision == now.precision:
            loss_scale = load_tree(source, program, "loss_scale")
        if before.spike_guard:
            guard = load_tree(source, program, "spike_guard")
        if before.fp8_scaling == "delayed":
            ranges = load_tree(source, program, "fp8_ranges")
        reference = load_tree(source, program, "reference") if self.bookmark.step else program.reference_from(weights)
        optimizer = load_tree(source, program, "optimizer")
        is_averaged = source.config.optimizer.ema
        average = load_tree(source, program, "average") if is_averaged else program.average_from(weights)
        return TrainState(weights, optimizer, loss_scale, guard, ranges, reference, average), self.bookmark

    def use(self, program: StepProgram) -> None:
        """From now on, saves and restores states of `program`: the same model in another layout."""
        self._writer.use(program)
        self._program, self._config = program, program.config
        self._team.on_first(lambda: run_folder.write_config(self.folder, self._config))

    def is_overdue(self) -> bool:
        """Whether to call `save` now, by this host's clock or after a fault. The processes must still agree."""
        return self._saver.is_overdue()

    def save(self, state: TrainState, bookmark: Bookmark) -> None:
        """Starts a save; `state` may be donated on return. A failure is reported, and only several end the run."""
        contents = {
            "progress": dataclasses.asdict(bookmark),
            "config": self._config.model_dump(mode="json"),
            "data": self._data.fingerprint,
            "tokenizer": self._tokenizer_record,
            "origin": self._origin,
            "start": self._start,
            "own_code": self._program.own_code,
            "own_family": not find_family(self._config.model.family).is_built_in,
        }
        self._saver.save(state, contents)

    def wait(self) -> None:
        """Returns once no save is under way."""
        self._saver.wait()

    def _tokenizer_files(self) -> dict[str, bytes]:
        """Read now, since their folder may go while the run trains. Process 0 writes them."""
        files: dict[str, bytes] = {}
        source = self._config.model.init_from
        if self._tokenizer_record["stored"] and self._config.checkpoint.saves:
            self._team.on_first(lambda: files.update(self._data.tokenizer.with_originals(source)))
        return files

    def _find_saved(self) -> list[Any] | None:
        """The store that holds this run's checkpoints, as its fields; None if the run has never saved."""
        store = run_folder.store_to_resume_from(self.folder, self.store)
        if folders.list_checkpoints(store):
            return [str(store.home), store.is_run_folder]
        if records := self._records(store):
            raise InputError(
                f"{self.folder} saved step {max(records.values())}, but {store.checkpoints} holds no checkpoint now. "
                f"Copy it back, or {store.elsewhere}. To start again from step 1 here, delete {' and '.join(records)}."
            )
        return None

    def _start_afresh(self) -> None:
        """The first changes that a run with no checkpoint makes to the folder and the store."""
        self._set_damaged_records_aside()
        kept = run_folder.keep_earlier_run(self.folder, self._config)
        if kept or (self.folder / CONFIG).exists():
            self._notify(
                f"{self.folder} holds an earlier run with no checkpoint, so this one starts from step 1."
                + (f" That run's records are kept in {kept}." if kept else "")
            )
        run_folder.write_config(self.folder, self._config)

    def _set_damaged_records_aside(self) -> None:
        for home in dict.fromkeys([place_of(self.folder), self.store.home]):
            ownership.set_damaged_aside(home, self._notify)

    def _records(self, store: Store) -> dict[str, int]:
        """The last step saved, according to each `run.json`."""
        homes = dict.fromkeys([place_of(self.folder), store.home])
        return {str(home / RECORD): record.step for home in homes if (record := read_record(home))}

    def _say_if_not_exportable(self) -> None:
        try:
            model_type = model_type_of(model := self._config.model, (self._origin or {}).get("config"))
            names = TensorNames.published(as_exported(model, model_type), model_type)
            names.shapes  # noqa: B018 (It raises if a weight has no tensor.)
            for note in notes_on_export(model, model_type):
                self._notify(note)
        except InputError as error:
            self._notify(f"`jaxtrain convert` will not be able to export this model to Hugging Face. {error}")

    def _plan_import(self) -> None:
        config, model, adapters = self._config, self._config.model, self._config.lora.init_from
        own: dict[str, Any] = {}
        self._origin = self._team.agree(lambda: own.update(describe_origin(model, self._notify, adapters)) or own)
        self._start = self._team.on_first(lambda: rounding.sample_of_start(config, StoredModel(model, adapters).reader))
        if note := tokenizer_checks.check_suits_import(self._config, self._data.tokenizer):
            self._notify(note)
        # Hosts with caches of their own may hold different versions of a model from the Hub.
        if len(set(self._team.gather(own["fingerprint"]))) > 1:
            raise InputError(
                f"model.init_from={model.init_from} holds other weights on some hosts. Copy the same files to each, "
                "or for a name on the Hub, run `hf download` on each."
            )

    def _plan_resume(self, store: Store) -> None:
        checkpoint = folders.find_checkpoint(store, notify=self._notify, team=self._team, fall_back=True)
        warnings = resuming.check_own_code(checkpoint, self._program.own_code, self._untrained)
        changes = resuming.check_resume(checkpoint, self._config)
        if self._program.keeps_reference and not any(
            key.startswith("reference.") for key in checkpoint.manifest["arrays"]
        ):
            raise resuming.refusal(checkpoint, "its objective now needs the first weights, which it did not keep")
        self._data.resume(checkpoint.manifest["data"])
        if difference := describe_difference(checkpoint.manifest["data"], self._data.fingerprint, checkpoint.step):
            raise resuming.refusal(checkpoint, difference)
        if "model.init_from" in changes and not self._starts_from_origin_of(checkpoint):
            cause = resuming.describe({"model.init_from": changes["model.init_from"]})
            raise resuming.refusal(checkpoint, f"{cause}, which holds other weights", can_branch=False)
        self._check_tokenizer(checkpoint)
        if (total := self._data.total_steps()) < checkpoint.step:
            cause = f"it would end at step {total}, which is past; train.steps={checkpoint.step} or more would work"
            raise resuming.refusal(checkpoint, cause)
        self._source, self._origin = checkpoint, checkpoint.manifest["origin"]
        self.bookmark, self._start = Bookmark(**checkpoint.manifest["progress"]), checkpoint.manifest.get("start")
        self._writer.saved_step = checkpoint.step
        self._team.on_first(lambda: self._take_over(checkpoint))
        self._notify(f"Resuming from step {checkpoint.step} of {store.home}.")
        if changes:
            self._notify(
                f"Changed since then, and applied from step {checkpoint.step + 1}: {resuming.describe(changes)}."
            )
        for warning in warnings:
            self._notify(warning)

    def _take_over(self, checkpoint: Checkpoint) -> None:
        """The first changes that a resume makes to the folder and the store."""
        store = checkpoint.store
        newest = folders.step_of(folders.list_checkpoints(store)[0])
        if (recorded := max(self._records(store).values(), default=0)) > newest:
            self._notify(f"warning: the checkpoint of step {recorded} is missing. Falling back to an earlier one.")
        self._set_damaged_records_aside()
        run_folder.bring_back(self.folder, store)
        if not store.is_run_folder and not (self.folder / METRICS).exists():
            self._notify(f"warning: {store.home} has no {METRICS}, so earlier steps will be missing from it.")
        if store == self.store:  # An earlier one is not held, so it is only read.
            folders.note_damage(checkpoint)
            folders.remove_unfinished(store)
            if not store.is_run_folder:
                write_record(self.folder, store, max(recorded, checkpoint.step))

    def _check_tokenizer(self, checkpoint: Checkpoint) -> None:
        tokenizer_checks.check_suits_checkpoint(checkpoint, self._config, self._data.tokenizer, self._tokenizer_record)

    def _starts_from_origin_of(self, checkpoint: Checkpoint) -> bool:
        model, origin = self._config.model, checkpoint.manifest["origin"]
        if not model.init_from:
            return True

        def fingerprints() -> list[str]:
            stored = StoredModel(model, self._config.lora.init_from)
            return [stored.fingerprint(), stored.fingerprint(with_adapter=False)]  # Earlier releases read no adapter.

        return origin is not None and origin["fingerprint"] in self._team.on_first(fingerprints)

    def _plan_branch(self, checkpoint: Checkpoint) -> None:
        config, own_code = self._config, self._program.own_code
        resuming.check_branch(checkpoint, config, own_code, self._untrained)
        self._check_tokenizer(checkpoint)
        self._source, self._origin = checkpoint, checkpoint.manifest["origin"]
        keeps_adapters = config.tuning.goes_on_from(checkpoint.config.tuning)
        if self._origin:  # Other adapters than the parent's start from weights that have the parent's merged in.
            self._origin = self._origin | {"is_base": keeps_adapters and is_on_origin(checkpoint.config, self._origin)}
        reader = functools.partial(open_weight, checkpoint)
        self._start = self._team.on_first(lambda: rounding.sample_of_start(config, reader, is_stored=keeps_adapters))
        self._with_optimizer = config.checkpoint.load_optimizer
        changes = resuming.changes_between(checkpoint.config, config)
        stopped = DataPosition.from_json(checkpoint.manifest["progress"]["data_position"])
        position, fates = self._data.branch(checkpoint.config, checkpoint.manifest["data"], checkpoint.step, stopped)
        self.bookmark = Bookmark(data_position=position.to_json())
        self._notify(
            f"Branching from step {checkpoint.step} of {checkpoint.store.home}, with "
            f"{'its optimizer state' if self._with_optimizer else 'a new optimizer'}. Steps count from 1. "
            + " ".join(fates)
        )
        for part in ("optimizer", "loss"):
            if checkpoint.own_code.get(part) != own_code.get(part):
                self._notify(f"The {part} is not the one that trained the checkpoint.")
        if model := {key: pair for key, pair in changes.items() if key.startswith("model.")}:
            self._notify(f"The weights are the checkpoint's, and {resuming.describe(model)}.")
