"""Ranks the layouts that fit, and says what would fit when none does."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain import garbage, schedules
from jaxtrain.config import Config, MeshShape, resolve
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.costing.layouts import Choices
from jaxtrain.planner import display
from jaxtrain.planner.candidates import Space, held_fixed
from jaxtrain.planner.costs.attention import portable_notices
from jaxtrain.planner.costs.memory import checkpoint_bytes, memory_parts, pinned_bytes
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.costs.timing import time_parts
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.profiles import CLUSTERS, GIB, Cluster, load_cluster
from jaxtrain.planner.prediction import Prediction, basis, predict_all
from jaxtrain.settings.mesh import AXES
from jaxtrain.text import amount
from jaxtrain.tracing.editions import running_own_code

VERSION = 1
MOST_GPUS = 2**20
# Each later round takes the best few layouts of each mesh, up to a total, and tries further options on them.
SHORTLIST_PER_MESH, SHORTLIST = 8, 600
# How many layouts are priced at once. More would not fit in the CPU's cache.
BLOCK = 32768
# Another batch size is pointed out if it is this much faster.
MUCH_FASTER = 1.1
# The compiler can need this much more memory than is predicted.
MEMORY_DOUBT = 0.1
# Offloading is chosen only if it is this much faster, and fits in this share of the host's memory beside a checkpoint.
WORTH_OFFLOADING, MOST_OF_THE_HOST = 1.03, 0.8


@dataclasses.dataclass(frozen=True)
class Plan(display.Displayed):
    config: Config
    gpus: int
    cluster: Cluster
    rows: tuple[Prediction, ...]
    """The best layout of each of the best meshes, fastest first. All fit."""
    searched: int
    fitting: int
    fixed: Mapping[str, Any]
    """The settings that were given, and so not searched."""
    advice: tuple[str, ...] = ()
    """If nothing fits: why not, and what would."""
    ruled_out: tuple[str, ...] = ()
    """Which layouts the model's own code cannot run, and why."""

    @property
    def best(self) -> Prediction:
        if not self.rows:
            raise InputError(" ".join(self.advice))
        return self.rows[0]

    @property
    def notices(self) -> list[str]:
        return [*portable_notices(self.config, self.cluster), *filter(None, self.ruled_out)]

    @functools.cached_property
    def faster_batch(self) -> Prediction | None:
        """The best layout at a nearby global batch, if that is much faster. It takes up to two more searches."""
        if not self.rows:
            return None
        configs = (self.config.replace(train={"global_batch": it}) for it in _rounder_batches(self.config, self.gpus))
        bests = [row for config in configs for row in search(config, self.gpus, self.cluster, 1, self.fixed).rows]
        faster = (row for row in bests if row.tokens_per_s_per_gpu >= MUCH_FASTER * self.best.tokens_per_s_per_gpu)
        return max(faster, key=lambda row: row.tokens_per_s_per_gpu, default=None)

    def to_json(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("gpus", "searched", "fitting")}
        layouts = [row.to_json() for row in self.rows]
        more: dict[str, Any] = {
            "fixed": dict(self.fixed),
            "layouts": layouts,
            "advice": list(self.advice),
            "notices": self.notices,
        }
        more["basis"] = basis(self.config, self.cluster)
        more["faster_batch"] = (it := self.faster_batch) and {
            "global_batch": it.config.train.global_batch,
            "tokens_per_s_per_gpu": it.tokens_per_s_per_gpu,
        }
        return {"version": VERSION, "cluster": self.cluster.name, **facts, **more}

    def blocks(self) -> list[display.Paragraph]:
        blocks: list[display.Paragraph] = [f"{describe(self.config)} on {self.gpus:,} × {self.cluster.name}"]
        if self.fixed:
            blocks.append("Held fixed, as given: " + " ".join(f"{key}={value}" for key, value in self.fixed.items()))
        if not self.rows:
            return [*blocks, "", *self.advice]
        blocks += [
            *self.notices,
            f"{self.fitting:,} of {self.searched:,} layouts fit in {self.cluster.usable_bytes / GIB:.1f} GiB.",
            "",
        ]
        settings = [name for name in self.best.shown_settings if any(row.shown_settings[name] for row in self.rows)]
        header = ("#", "mesh", *settings, "GiB", "step s", "tokens/s/GPU", "MFU")
        rows = [(str(rank), *_cells(row, settings)) for rank, row in enumerate(self.rows, 1)]
        blocks += [display.TextTable(header, rows, left=("mesh", *settings)), "", *basis(self.config, self.cluster)]
        if self.best.peak_bytes * (1 + MEMORY_DOUBT) > self.cluster.usable_bytes:
            blocks.append(
                f"The first layout is within {MEMORY_DOUBT:.0%} of the memory limit, and a prediction can be that far "
                "off. `plan --compile N` checks the best N."
            )
        if faster := self.faster_batch:
            gain = faster.tokens_per_s_per_gpu / self.best.tokens_per_s_per_gpu - 1
            blocks.append(
                f"train.global_batch={faster.config.train.global_batch} would be {gain:.0%} faster: "
                f"{faster.tokens_per_s_per_gpu:,.0f} tokens/s per GPU with {faster.summary()}."
            )
        for rank, row in enumerate(self.rows, 1):
            blocks += ["", f"{rank}. {row.summary()}", *row.details()]
        return blocks


@garbage.collecting_rarely()
def plan(
    config: Config,
    gpus: int,
    cluster: str | Path | Cluster = "h100",
    top: int = 10,
    *,
    axes: Mapping[str, int] | None = None,
    run: Sequence[str] | None = None,
) -> Plan:
    """The `top` fastest layouts for the config's model and global batch.

    A searched setting that the config was given explicitly is held fixed, as are the mesh's axes above 1 (or `axes`).
    `run` is the command line that gave the config; the printed commands then start with it.
    """
    config = config.for_platform("gpu")
    found = search(config, gpus, load_cluster(cluster), top, held_fixed(config, axes), run)
    return found if found.rows else dataclasses.replace(found, advice=_advice(found))


def search(
    config: Config, gpus: int, cluster: Cluster, top: int, fixed: Mapping[str, Any], run: Sequence[str] | None = None
) -> Plan:
    if not 1 <= gpus <= MOST_GPUS:
        raise InputError(f"--gpus {gpus} is out of range. A count from 1 to {MOST_GPUS:,}, such as 8, would work.")
    if top < 1:
        raise InputError(f"--top {top} leaves nothing to show. --top 5 would work.")
    rates.peak_flops(cluster, config.train.precision)
    schedules.default_chunks(config.parallel.schedule)
    if "parallel.schedule" in fixed or "pp" in fixed:
        name = fixed.get("parallel.schedule", "zero_bubble")
        schedules.check(name, fixed.get("pp", 2), config.parallel.chunks)
    space = Space(config, gpus, fixed)
    ruled_out = tuple(space.ruled_out())
    if not space.meshes:
        return Plan(config, gpus, cluster, (), 0, 0, fixed, ruled_out=ruled_out)
    everything = space.everything()
    ranked, _ = _ranked(config, everything, cluster, fixed)
    rows: list[Prediction] = []
    if len(ranked.dp):
        refined, _ = _ranked(config, space.refined(_best_of_each_mesh(ranked, top)), cluster, fixed)
        finalists, seconds = _ranked(config, space.rearranged(_best_of_each_mesh(refined, top)), cluster, fixed)
        on_device = finalists.offload == 0
        finalists = finalists.take(on_device | (WORTH_OFFLOADING * seconds < seconds[on_device].min(initial=np.inf)))
        # Each mesh's best layout comes first. Two spares replace any that overflow once their schedule is simulated.
        chosen = np.argsort(_place_among_equals(finalists[: len(AXES)]), kind="stable")[: top + 2]
        configs = [resolve(space.config_of(finalists, index)) for index in chosen]
        rows = [row for row in predict_all(configs, cluster, None if run is None else tuple(run)) if row.fits]
    rows = sorted(rows[:top], key=lambda row: row.step_time_s)
    return Plan(config, gpus, cluster, tuple(rows), len(everything.dp), len(ranked.dp), fixed, ruled_out=ruled_out)


def describe(config: Config) -> str:
    model = config.model
    return (
        f"{model.source_name} ({amount(blueprint_of(model).parameter_count)} parameters, "
        f"{config.train.precision}), {config.train.global_batch:,} sequences of {config.data.seq_len:,} a step"
    )


def _rounder_batches(config: Config, gpus: int) -> list[int]:
    """The nearest global batches, within a quarter, that are a multiple of the GPU count times a power of two."""
    batch = config.train.global_batch
    unit = gpus * 2.0 ** math.floor(math.log2(batch / 4 / gpus))
    unit = int(max(unit, gpus // (gpus & -gpus)))  # The GPU count can be halved only while it is even.
    sizes = {batch // unit * unit, -(-batch // unit) * unit} - {batch}
    return sorted(size for size in sizes if abs(size - batch) <= batch / 4)


def _in_blocks(config: Config, choices: Choices, cluster: Cluster, measure: Any) -> np.ndarray:
    starts = range(0, len(choices.dp), BLOCK)
    parts = (measure(Steps(config, choices.take(slice(start, start + BLOCK)), cluster)) for start in starts)
    with running_own_code():  # `Space` has checked for edits to the model's code, so each block need not.
        return np.concatenate([sum(part.values()) for part in parts] or [[]])


def _peaks(config: Config, choices: Choices, cluster: Cluster, fixed: Mapping[str, Any]) -> np.ndarray:
    """Each layout's peak bytes. It is infinite if the search chose `train.offload`, and the host lacks the memory."""
    peaks = _in_blocks(config, choices, cluster, memory_parts)
    if "train.offload" not in fixed:
        (rows,) = np.nonzero(choices.offload)
        held = _in_blocks(config, choices.take(rows), cluster, _on_host)
        peaks[rows[held > MOST_OF_THE_HOST * cluster.gpu.host_memory_gib * GIB]] = np.inf
    return peaks


def _on_host(steps: Steps) -> dict[str, Any]:
    """For each GPU, with one process a node. That pins one more pool, to stage transfers."""
    pools = 1 + 1 / np.minimum(steps.gpus, steps.cluster.gpus_per_node)
    return {"pinned": pools * pinned_bytes(steps), "checkpoint": checkpoint_bytes(steps)}


def _ranked(config: Config, choices: Choices, cluster: Cluster, fixed: Mapping[str, Any]) -> tuple[Choices, np.ndarray]:
    """The layouts that fit and their step times, fastest first. Less memory breaks a tie."""
    peaks = _peaks(config, choices, cluster, fixed) * cluster.memory_scale
    fits = peaks <= cluster.usable_bytes
    fitting = choices.take(fits)
    seconds = _in_blocks(config, fitting, cluster, lambda steps: time_parts(steps, cluster))
    order = np.lexsort((peaks[fits], np.log(seconds).round(9)))
    return fitting.take(order), seconds[order]


def _best_of_each_mesh(ranked: Choices, top: int) -> Choices:
    # Layouts that offload have a quota of their own, since they may be dropped in the end.
    places = _place_among_equals([*ranked[: len(AXES)], ranked.offload])
    return ranked.take(np.flatnonzero(places < max(SHORTLIST_PER_MESH, top))[: SHORTLIST + top])


def _place_among_equals(columns: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, how many earlier ones have the same values."""
    order = np.lexsort(columns)
    rows = np.transpose(columns)[order]
    is_first = np.concatenate([[True], (rows[1:] != rows[:-1]).any(1)])
    places = np.empty(len(order), int)
    places[order] = np.arange(len(order)) - np.flatnonzero(is_first)[is_first.cumsum() - 1]
    return places


def _smallest_peak(config: Config, gpus: int, cluster: Cluster, fixed: Mapping[str, Any]) -> float:
    """The least memory that any layout needs. It is infinite if no mesh is valid."""
    leanest = {"train.recompute": "full", "train.micro_batch": 1} | dict(fixed)
    space = Space(config, gpus, leanest)
    return _peaks(config, space.everything(), cluster, fixed).min() if space.meshes else np.inf


def _advice(failed: Plan) -> tuple[str, ...]:
    """Why nothing fits, and what would. Each suggestion has been checked by a search."""
    config, gpus, cluster, fixed = failed.config, failed.gpus, failed.cluster, failed.fixed

    def fits(config: Config = config, gpus: int = gpus, fixed: Mapping[str, Any] = fixed) -> bool:
        return _smallest_peak(config, gpus, cluster, fixed) * cluster.memory_scale <= cluster.usable_bytes

    least = _smallest_peak(config, gpus, cluster, fixed)
    if failed.searched:
        cause = (
            f"Nothing fits on {gpus:,} × {cluster.name}: the smallest layout needs "
            f"{least * cluster.memory_scale / GIB:,.1f} GiB a GPU, of {cluster.usable_bytes / GIB:.1f} usable."
        )
    else:
        cause = f"No mesh of {gpus:,} GPUs suits this model and batch. {_objection(config, gpus, fixed)}".strip()
    ways = []
    freed = [key for key in fixed if fits(fixed=_without(fixed, key), config=_unset(config, key))]
    if freed or (fixed and fits(fixed={}, config=_unset(config, *fixed))):
        ways.append(f"leaving {' or '.join(freed) or ' and '.join(fixed)} to the planner")
    counts = sorted((2**power for power in range(MOST_GPUS.bit_length())), key=lambda count: abs(count - gpus))
    room = 16 * blueprint_of(config.model).parameter_count * 0.75 / cluster.usable_bytes
    if count := next((count for count in counts if count >= room and fits(gpus=count)), None):
        ways.append(f"--gpus {count}")
    if not failed.searched:
        rows = -(-config.train.global_batch // gpus) * gpus
        if fits(config=config.replace(train={"global_batch": rows})):
            ways.append(f"train.global_batch={rows}")
    else:
        halved = itertools.takewhile(lambda n: n >= 512, (config.data.seq_len >> shift for shift in range(1, 32)))
        if length := next((n for n in halved if fits(config=config.replace(data={"seq_len": n}))), None):
            ways.append(f"data.seq_len={length}")
        if config.train.precision == "fp32" and fits(config=config.replace(train={"precision": "bf16"})):
            ways.append("train.precision=bf16")
        ways += [f"--cluster {name}" for name in CLUSTERS if least <= load_cluster(name).usable_bytes][-1:]
    return (
        cause,
        *failed.ruled_out,
        f"What would work: {'; or '.join(ways)}." if ways else "Only a smaller model would work.",
    )


def _objection(config: Config, gpus: int, fixed: Mapping[str, Any]) -> str:
    """Why the plainest mesh fails: the fixed axes, with the other GPUs in `dp`."""
    try:
        mesh = MeshShape.parse({"dp": -1} | {axis: fixed[axis] for axis in AXES if axis in fixed}).filled(gpus)
    except InputError as error:
        return f"{str(error).split('. ')[0].capitalize()}."
    objection = Space(config, gpus, fixed).objection(mesh)
    # `Plan.ruled_out` says why a model's own code cannot take a mesh.
    return f"With {mesh}, {str(objection).split('. ')[0]}." if type(objection) is InputError else ""


def _without(fixed: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fixed.items() if name != key}


def _unset(config: Config, *keys: str) -> Config:
    for section, _, name in (key.partition(".") for key in keys if "." in key):
        config = config.replace(None, **{section: {name: type(getattr(config, section)).model_fields[name].default}})
    return config


def _cells(row: Prediction, settings: Sequence[str]) -> tuple[str, ...]:
    return (
        str(row.config.mesh),
        *(row.shown_settings[name] or "-" for name in settings),
        f"{row.peak_gib:.1f}",
        f"{row.step_time_s:.3g}",
        f"{row.tokens_per_s_per_gpu:,.0f}",
        f"{row.mfu:.1%}",
    )
