"""Compares a layout's loss and gradients with one device's."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxtrain.config import Config, resolve
from jaxtrain.config.one_rule import fault_across_rows
from jaxtrain.engine.starting import host_memory
from jaxtrain.engine.verifying.culprits import Culprit, origin_of
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.job import coordination
from jaxtrain.objectives.objective import ReadRows
from jaxtrain.step.losses import OwnLoss
from jaxtrain.step.own_optimizer import MakeOptimizer
from jaxtrain.step.program import StepProgram
from jaxtrain.text import Notify, finite

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
# The planner's figures are estimates, and a host has other work.
USABLE_SHARE = 0.75
# One fault spoils the gradient of every weight before it, so a longer list says nothing more.
MOST_LISTED = 3


@dataclasses.dataclass(frozen=True)
class Answer:
    """What no layout may change. The gradients are in their one-device form, and in the model's order."""

    loss: float
    grad_norm: float
    gradients: dict[str, np.ndarray]
    unequal_copies: tuple[str, ...] = ()
    """The gradients whose replicas on this host differ from each other."""


@dataclasses.dataclass(frozen=True)
class Verification:
    mesh: str
    loss: float
    reference_loss: float
    errors: dict[str, float]
    """For `grad_norm` and each gradient, the norm of the difference over the norm of the reference."""
    unequal_copies: tuple[str, ...]
    update_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    """The same for each weight's update, if the user gave an optimizer."""
    shrunk: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """If the model did not fit one device: each key that was changed, with its value before and after."""
    loss_tolerance: float = LOSS_TOLERANCE
    gradient_tolerance: float = GRADIENT_TOLERANCE
    culprit: Culprit | None = None
    """Where a mismatch of the loss or the gradients comes from."""

    @property
    def mismatches(self) -> list[str]:
        # Written so that NaN fails.
        loss = [] if abs(self.loss - self.reference_loss) <= self.loss_tolerance else ["loss"]
        wrong = [name for name, error in self.errors.items() if not error <= self.gradient_tolerance]
        updates = [
            _update_of(name) for name, error in self.update_errors.items() if not error <= self.gradient_tolerance
        ]
        return list(dict.fromkeys([*loss, *wrong, *self.unequal_copies, *updates]))

    @property
    def _wrong_gradients(self) -> list[str]:
        return [name for name in self.errors if name != "grad_norm" and name in self.mismatches]

    @property
    def first_mismatch(self) -> str | None:
        """The first weight, in the model's order, whose gradient differs."""
        return next(iter(self._wrong_gradients), None)

    @property
    def worst_mismatch(self) -> str | None:
        return max(self._wrong_gradients, key=lambda name: np.nan_to_num(self.errors[name], nan=np.inf), default=None)

    @property
    def ok(self) -> bool:
        return not self.mismatches

    @property
    def verdict(self) -> str:
        if self.ok:
            return "matches one device"
        wrong, gradients = self._wrong_gradients, len(self.errors) - 1
        counted = [f"{len(wrong)} of {gradients} gradients"] if len(wrong) > MOST_LISTED else wrong
        others = [name for name in self.mismatches if name not in wrong and (name != "grad_norm" or not wrong)]
        return f"does NOT match one device in {', '.join([*others, *counted])}"

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "mesh": self.mesh,
            "loss": finite(self.loss),
            "reference_loss": finite(self.reference_loss),
            "errors": finite(self.errors),
            "update_errors": finite(self.update_errors),
            "mismatches": self.mismatches,
            "first_mismatch": self.first_mismatch,
            "worst_mismatch": self.worst_mismatch,
            "culprit": self.culprit and dataclasses.asdict(self.culprit),
            "tolerances": {"loss": self.loss_tolerance, "gradient": self.gradient_tolerance},
            "shrunk": {key: {"from": old, "to": new} for key, (old, new) in self.shrunk.items()},
        }

    def __str__(self) -> str:
        width = max(28, *(len(name) + 1 for name in [*self.errors, *map(_update_of, self.update_errors)]))

        def line(name: str, error: float) -> str:
            verdict = (
                "COPIES DIFFER" if name in self.unequal_copies else "MISMATCH" if name in self.mismatches else "ok"
            )
            return f"  {name:<{width}}{error:>10.1e}  {verdict}"

        changes = "; ".join(f"{key} from {json.dumps(a)} to {json.dumps(b)}" for key, (a, b) in self.shrunk.items())
        updates = [line(_update_of(name), error) for name, error in self.update_errors.items()]
        spoilt = self._wrong_gradients if len(self._wrong_gradients) > MOST_LISTED else []
        shown = {self.worst_mismatch, self.culprit and self.culprit.weight}
        errors = {name: error for name, error in self.errors.items() if name not in spoilt or name in shown}
        return "\n".join(
            [
                *([f"Shrunk to fit one device: {changes}."] if changes else []),
                f"Loss {self.loss:.7f}, and {self.reference_loss:.7f} on one device. "
                f"Allowed: {self.loss_tolerance:.0e}.",
                line("loss", abs(self.loss - self.reference_loss)),
                f"Gradients, relative to their norm. Allowed: {self.gradient_tolerance:.0e}.",
                *(line(name, error) for name, error in errors.items()),
                *(["The optimizer's updates, from the same gradients.", *updates] if updates else []),
                f"{self.mesh} {self.verdict}.",
                *([str(self.culprit)] if self.culprit else []),
            ]
        )


def _update_of(name: str) -> str:
    return f"update of {name}"


def on_one_device(config: Config) -> Config:
    """The same model and batch with every layout setting at its plainest."""
    parallel = type(config.parallel)().model_dump() | {"zero": 0}
    train = {
        "micro_batch": 1 if fault_across_rows(config) else None,
        "recompute": "none",
        "recompute_layers": None,
        "offload": "none",
        "unroll": False,
        "attention": "blockwise",
        "recurrence": "chunks",
    }
    return config.replace(mesh="dp=1", parallel=parallel, train=train)


def answer(program: StepProgram, weights: dict[str, jax.Array], read: ReadRows, rows: int) -> Answer:
    gradients, metrics = program.gradients(weights, program.place_batch(read, rows))
    unequal = tuple(name for name, gradient in gradients.items() if not _copies_agree(gradient))
    return Answer(float(metrics["loss"]), float(metrics["grad_norm"]), _whole(program, gradients), unequal)


def compare(mesh: str, found: Answer, reference: Answer) -> Verification:
    errors = {"grad_norm": _error(found.grad_norm, reference.grad_norm)}
    for name in found.gradients | reference.gradients:
        # A weight that does not train has no gradient.
        errors[name] = _error(found.gradients.get(name, 0.0), reference.gradients.get(name, 0.0))
    return Verification(mesh, found.loss, reference.loss, errors, found.unequal_copies)


def verify(
    config: Config,
    devices: Sequence[Any] | None = None,
    *,
    optimizer: MakeOptimizer | None = None,
    loss: OwnLoss | None = None,
    memory_gib: float | None = None,
    notify: Notify = lambda message: None,
) -> Verification:
    """On the run's first batch and initial weights. Both sides compute in fp32, where rounding hides nothing.

    A model that does not fit one device, or `memory_gib`, is shrunk first.
    """
    from jaxtrain.checkpoints.importing import import_weights
    from jaxtrain.checkpoints.resuming import changes_between
    from jaxtrain.checkpoints.trained_tokenizer import stop_ids
    from jaxtrain.data import open_training_data
    from jaxtrain.engine.running.preparing import Surroundings, prepared_alone
    from jaxtrain.engine.teaching.scoring import Scoring
    from jaxtrain.objectives.registry import objective_of

    # Only these kernels have an fp32 form.
    named = {"attention": config.train.attention, "grouped_matmul": config.train.grouped_matmul}
    kernels = {key: name if name in ("blockwise", "pallas", "loop") else "auto" for key, name in named.items()}
    whole = config.replace(train={"precision": "fp32", "fp8_scaling": "tensor", "recurrence": "auto", **kernels})
    config = fitted(whole, memory_gib, updates=optimizer is not None)
    data = open_training_data(config.replace(data={"skip_steps": None}))
    batch = data.plan(1, data.start())
    read: ReadRows = batch.read
    scoring = None
    if teacher := objective_of(config).teacher:
        scoring = Scoring(teacher, config, data.tokenizer, coordination.all_processes(), notify)
        scoring.complete(
            lambda: [batch.read(0, batch.rows)], devices or jax.devices()[: config.mesh.devices], lambda: None
        )
    surroundings = Surroundings(data.tokenizer, stop_ids(data.tokenizer, None), scoring.store if scoring else None)
    answers: list[Answer] = []
    updates = []
    notify_once = functools.cache(notify)

    def start(settings: Config, where: Sequence[Any] | None) -> tuple[StepProgram, dict[str, jax.Array]]:
        program = StepProgram(settings, where, optimizer=optimizer, loss=loss, weighted=data.is_weighted)
        return program, import_weights(program, notify_once) if config.model.init_from else program.init_weights()

    for settings, where in ((config, devices), (on_one_device(config), jax.local_devices()[:1])):
        program, weights = start(settings, where)
        read = read if answers else prepared_alone(program, weights, read, batch.rows, surroundings)
        answers.append(answer(program, weights, read, batch.rows))
        if optimizer is not None:
            # The same gradients for both: an optimizer that takes signs would blow up the rounding of tiny ones.
            given = {name: program.placement.from_portable(name, x) for name, x in answers[0].gradients.items()}
            updates.append(_whole(program, program.first_updates(weights, given, config.optimizer.lr)))
            del given
        del weights  # Before the other side's take their place.
    update_errors = {name: _error(updates[0][name], right) for name, right in updates[1].items()} if updates else {}
    verification = compare(str(config.mesh), *answers)

    def matches(mesh: str) -> bool | None:
        """None if this process cannot run that mesh by itself."""
        if mesh == str(config.mesh):
            return False
        try:
            settings = resolve(
                config.replace(mesh, parallel={"zero_group": None}, train={"micro_batch": config.micro_batch})
            )
        except InputError:
            return None
        if len(where := jax.local_devices()[: settings.mesh.devices]) < settings.mesh.devices:
            return None
        notify(f"They differ. Trying {mesh} alone.")
        return compare(mesh, answer(*start(settings, where), read, batch.rows), answers[1]).ok

    culprit = None
    if not verification.ok:
        in_forward = "loss" in verification.mismatches
        weight = None if in_forward else origin_of(config, answers[0].gradients, answers[1].gradients, _differs)
        culprit = Culprit.found(config, matches, in_forward, weight or (verification.worst_mismatch, None))
    return dataclasses.replace(
        verification, update_errors=update_errors, shrunk=changes_between(whole, config), culprit=culprit
    )


def fitted(config: Config, memory_gib: float | None = None, updates: bool = False) -> Config:
    """`config`, shrunk if `verify` would run out of memory. `updates`: whether it is to run the optimizer too."""
    from jaxtrain.engine.verifying.shrinking import shrunk

    if memory_gib is not None and not memory_gib > 0:
        raise InputError(f"--memory-gib {memory_gib:g} is not above 0. --memory-gib 16 would work.")
    device, hosts = jax.local_devices()[0], coordination.hosts()
    host = host_memory.available_bytes() / hosts.count(hosts[jax.process_index()])
    own = memory_gib * 2**30 if memory_gib else (device.memory_stats() or {}).get("bytes_limit", host)
    own, host = USABLE_SHARE * np.min(coordination.gather([own, host]), axis=0)

    @functools.cache
    def fullness(config: Config) -> float:
        sizes = [weight.size for weight in blueprint_of(config.model).weights.values()]
        # The host keeps both sides' results, and compares them a weight at a time in 64 bits.
        on_host = 8 * (1 + updates) * sum(sizes) + 20 * max(sizes)
        on_mesh, alone = (_device_bytes(each, updates) for each in (config, on_one_device(config)))
        if device.platform == "cpu":
            return (max(on_mesh * config.mesh.devices / len(hosts), alone) + on_host) / own
        return max(on_mesh / own, alone / own, on_host / host)

    smaller = shrunk(config, fullness)
    if (times := fullness(smaller)) > 1:
        works = f"--memory-gib {math.ceil(memory_gib * times)}" if memory_gib else "A shorter data.seq_len"
        raise InputError(
            f"verify cannot shrink this model enough: on {config.mesh} with data.seq_len={config.data.seq_len} it "
            f"still needs {times:.1f} times the memory. {works} would work."
        )
    return smaller


def _device_bytes(config: Config, updates: bool) -> int:
    from jaxtrain.planner import predict

    prediction = predict(config)
    if updates:  # Two updates, their sum, and the weights between them.
        return prediction.peak_bytes + 4 * prediction.memory["master_weights"]
    return prediction.peak_bytes - prediction.memory["optimizer"]


def _error(value: Any, right: Any) -> float:
    distance, size = (np.linalg.norm(np.asarray(x, np.float64).ravel()) for x in (value - right, right))
    return float(distance / size if size else distance)


def _differs(value: np.ndarray, right: np.ndarray) -> bool:
    return not _error(value, right) <= GRADIENT_TOLERANCE


def _whole(program: StepProgram, placed: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    names = [name for name in program.layout.splits if name in placed]
    return {name: _on_host(program.placement.to_portable(name, placed[name])) for name in names}


def _copies_agree(array: jax.Array) -> bool:
    first: dict[str, np.ndarray] = {}
    copies = [(str(shard.index), np.asarray(shard.data)) for shard in array.addressable_shards]
    return all(np.array_equal(first.setdefault(index, data), data, equal_nan=True) for index, data in copies)


def _on_host(array: jax.Array) -> np.ndarray:
    return np.asarray(array) if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
