"""The layouts that a search considers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxtrain import schedules
from jaxtrain.config import Config, MeshShape, check_layout
from jaxtrain.config.one_rule import BrokenRule, check_any_layout, fault_across_rows
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.costing.layouts import CONTEXT, OFFLOAD, OVERLAP, RECOMPUTE, TABLES, Choices, Layouts
from jaxtrain.parallel.overlap import costs as overlap
from jaxtrain.settings.mesh import AXES
from jaxtrain.tracing.editions import running_own_code

SEARCHED = {
    "parallel": ("zero", "zero_group", "schedule", "chunks", "context", "tables", "tp_overlap"),
    "train": ("micro_batch", "recompute", "recompute_layers", "offload", "pad_batch"),
}
CHUNKS = (1, 2, 4)
# The kinds of recomputation in between are tried only on the layouts that do well with these.
FIRST_RECOMPUTES = ("none", "selective", "full")
# Past this, a larger micro-batch makes no matmul faster and no collective cheaper.
MOST_TOKENS_PER_PASS = 65536
MOST_MICRO_BATCH_SIZES = 8


def divisors(number: int) -> list[int]:
    low = [value for value in range(1, math.isqrt(number) + 1) if number % value == 0]
    return sorted({*low, *(number // value for value in low)})


def held_fixed(config: Config, axes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """The searched settings that the user gave. By default, the mesh holds its axes of a size above 1."""
    fixed: dict[str, Any] = dict(axes if axes is not None else {a: n for a, n in config.mesh.sizes.items() if n > 1})
    for name, keys in SEARCHED.items():
        section = getattr(config, name)
        given = (key for key in keys if key in section.model_fields_set and getattr(section, key) is not None)
        fixed |= {f"{name}.{key}": getattr(section, key) for key in given}
    return fixed


@dataclasses.dataclass(frozen=True)
class Space:
    config: Config
    gpus: int
    fixed: Mapping[str, Any]

    @functools.cached_property
    def meshes(self) -> list[MeshShape]:
        """The meshes that pass `train`'s checks under some schedule."""
        return [mesh for mesh in self._objections if not self._objections[mesh] and self._schedules[mesh.pp]]

    def objection(self, mesh: MeshShape) -> InputError | None:
        try:
            check_layout(self._neutral.replace(mesh=mesh))
        except InputError as error:
            return error
        return None

    def ruled_out(self) -> list[str]:
        """For each axis, the smallest size that the model's own code cannot run, and why."""
        broken = [it for it in self._objections.values() if isinstance(it, BrokenRule)]
        faults = {setting: fault for error in broken for setting, fault in error.faults.items()}
        if "train.micro_batch" not in self.fixed and (across_rows := fault_across_rows(self.config)):
            faults["train.micro_batch", 2] = across_rows
        least = {key: (size, fault) for (key, size), fault in sorted(faults.items(), key=lambda it: -it[0][1])}
        return [f"Layouts such as {key}={size} are left out, since {fault}." for key, (size, fault) in least.items()]

    @functools.cached_property
    def _objections(self) -> dict[MeshShape, InputError | None]:
        check_any_layout(self.config)
        with running_own_code():  # Skips the check for edits to the model's code, which that call has just made.
            return {mesh: self.objection(mesh) for mesh in self._factorings()}

    def everything(self) -> Choices:
        """Each mesh with each ZeRO stage, micro-batch size, recomputation, offload and schedule."""
        recomputes = [RECOMPUTE.index(name) for name in self._options("train.recompute", FIRST_RECOMPUTES)]
        parallel = self.config.parallel
        grids, shared = [], []
        for mesh in self.meshes:
            zeros, sizes = tuple(self._zeros(mesh)), tuple(self._micro_batches(mesh))
            offloads = tuple(map(OFFLOAD.index, self._offloads(mesh)))
            grids.append(_grid(zeros, sizes, tuple(recomputes), offloads, tuple(self._schedules[mesh.pp])))
            shared.append((*mesh.sizes.values(), parallel.zero_group or mesh.dp))
        zero, size, recompute, offload, schedule, chunks = np.concatenate(grids, axis=1)
        dp, tp, cp, pp, ep, group = np.repeat(np.array(shared, float).T, [len(grid[0]) for grid in grids], axis=1)
        count = np.ceil(self.config.train.global_batch / (dp * ep * size))
        layers = self.config.train.recompute_layers or 0
        constants = CONTEXT.index(parallel.context), OVERLAP.index(parallel.tp_overlap), layers
        given = (np.full(len(dp), float(value)) for value in constants)
        columns = dp, tp, cp, pp, ep, zero, group, size, count, recompute, schedule, chunks, *given, offload
        return self._with_usual_overlap(
            Choices._make([*columns, np.full(len(dp), TABLES.index(parallel.tables), float)])
        )

    def _with_usual_overlap(self, choices: Choices) -> Choices:
        if "parallel.tp_overlap" in self.fixed:
            return choices
        # It follows from the mesh, ZeRO and the micro-batch, which consecutive layouts mostly share.
        first = np.diff(choices[: Choices._fields.index("micro_batches")], prepend=-1).any(0)
        places = first.cumsum() - 1
        return choices._replace(
            tp_overlap=1.0 * overlap.usual_overlap(Layouts(self.config, choices.take(first)))[places]
        )

    def rearranged(self, best: Choices) -> Choices:
        """Those layouts with each `parallel.tables` and each `parallel.tp_overlap`."""
        blueprint, variants = blueprint_of(self.config.model, self.config.tuning), []
        tables = self._options("parallel.tables", (it for it in TABLES if it != "first" or not blueprint.is_tied))
        for name, overlaps in itertools.product(
            tables, map(OVERLAP.index, self._options("parallel.tp_overlap", OVERLAP))
        ):
            differs = ((best.pp > 1) | (name == tables[0])) & ((best.tp * best.ep > 1) | (overlaps == best.tp_overlap))
            ones = np.ones_like(best.dp)
            variants.append(best._replace(tables=TABLES.index(name) * ones, tp_overlap=overlaps * ones).take(differs))
        return Choices(*map(np.concatenate, zip(*variants, strict=True)))

    def refined(self, shortlist: Choices) -> Choices:
        """Those layouts with each `parallel.context`, each `parallel.zero_group`, and fewer layers recomputed."""
        rows = []
        for row in map(Choices._make, np.transpose(shortlist).astype(int).tolist()):
            contexts = self._options("parallel.context", CONTEXT) if row.cp > 1 else [CONTEXT[row.context]]
            groups = self._options("parallel.zero_group", divisors(row.dp)[::-1] if row.zero else [row.dp])
            for context, group in itertools.product(contexts, groups):
                shards = group * row.cp * row.ep > 1 or group == row.dp
                if shards and (context != "ulysses" or self.config.model.heads // row.tp % row.cp == 0):
                    rows.append(row._replace(context=CONTEXT.index(context), zero_group=group))
        return self._partly_recomputed(self._with_usual_overlap(Choices(*np.array(rows, float).T)))

    def _partly_recomputed(self, choices: Choices) -> Choices:
        """Adds to each layout with full recomputation those that recompute some parts, or 1/8 to 7/8 of the layers."""
        if self.fixed.keys() & {"train.recompute", "train.recompute_layers"}:
            return choices
        full = choices.take(choices.recompute == RECOMPUTE.index("full"))
        depth = np.ceil(self.config.model.depth / (full.pp * full.chunks))
        lighter = [name for name in RECOMPUTE[:-1] if name != "experts" or self.config.model.experts]
        by_parts = (RECOMPUTE.index(name) for name in lighter if name not in FIRST_RECOMPUTES)
        variants = [choices, *(full._replace(recompute=np.full_like(depth, index)) for index in by_parts)]
        for eighths in range(1, 8):
            layers = np.ceil(depth * eighths / 8)
            is_new = (layers < depth) & (layers > np.ceil(depth * (eighths - 1) / 8))
            for others in map(RECOMPUTE.index, lighter):
                some = full._replace(recompute=np.full_like(depth, others), recompute_layers=layers * full.chunks)
                variants.append(some.take(is_new))
        return Choices(*map(np.concatenate, zip(*variants, strict=True)))

    def config_of(self, choices: Choices, index: int) -> Config:
        row = Choices(*(int(column[index]) for column in choices))
        name = schedules.NAMES[row.schedule]
        usual_chunks = row.pp == 1 or row.chunks == schedules.default_chunks(name)
        parallel = {
            "zero": row.zero,
            "zero_group": self.fixed.get("parallel.zero_group", None if row.zero_group == row.dp else row.zero_group),
            "schedule": name,
            "chunks": self.fixed.get("parallel.chunks", None if usual_chunks else row.chunks),
            "context": CONTEXT[row.context],
            "tables": TABLES[row.tables],
        }
        train = {"micro_batch": row.micro_batch, "recompute": RECOMPUTE[row.recompute]}
        train |= {"recompute_layers": row.recompute_layers or None, "offload": OFFLOAD[row.offload]}
        config = self.config.replace(mesh=MeshShape(*row[: len(AXES)]), parallel=parallel, train=train)
        if overlap.overlap_on_gpus(config) != OVERLAP[row.tp_overlap]:
            # The usual way stays unset, for a timing to confirm.
            config = config.replace(parallel={"tp_overlap": OVERLAP[row.tp_overlap]})
        return config.replace(train={"pad_batch": self.fixed.get("train.pad_batch", config.needs_padding)})

    @functools.cached_property
    def _neutral(self) -> Config:
        train = {"pad_batch": self.fixed.get("train.pad_batch", True)}
        if self._mixes_rows:
            train["micro_batch"] = self.fixed.get("train.micro_batch", 1)
        return self.config.replace(parallel={"chunks": None}, train=train)

    @functools.cached_property
    def _mixes_rows(self) -> bool:
        return fault_across_rows(self.config) is not None

    def _options(self, key: str, choices: Any) -> list[Any]:
        return [self.fixed[key]] if key in self.fixed else list(choices)

    def _factorings(self) -> Iterator[MeshShape]:
        model = self.config.model
        most = {"tp": model.heads, "cp": self.config.data.seq_len // 2, "pp": model.layers, "ep": model.experts}
        sizes = [self._options(axis, (n for n in divisors(self.gpus) if n <= max(most[axis], 1))) for axis in most]
        for tp, cp, pp, ep in itertools.product(*sizes):
            dp, left = divmod(self.gpus, tp * cp * pp * ep)
            # Unless the user asks for padding, no mesh has more ranks than the batch has rows.
            has_rows = dp * ep <= self.config.train.global_batch or self.fixed.get("train.pad_batch")
            if dp and not left and self.fixed.get("dp", dp) == dp and has_rows:
                yield MeshShape(dp, tp, cp, pp, ep)

    def _zeros(self, mesh: MeshShape) -> list[int]:
        """With a single data-parallel rank, all ZeRO stages are the same."""
        stages = range("parallel.zero_group" in self.fixed, 4) if mesh.batch_ranks * mesh.cp > 1 else [1]
        return self._options("parallel.zero", stages)

    def _offloads(self, mesh: MeshShape) -> list[str]:
        """Most layouts are pipelines. To keep the search fast, those offload only if the user asked for a pipeline."""
        is_asked_for = {"pp", "parallel.schedule"} & self.fixed.keys()
        return self._options("train.offload", OFFLOAD if mesh.pp == 1 or is_asked_for else ["none"])

    def _micro_batches(self, mesh: MeshShape) -> list[int]:
        """Micro-batch sizes that divide the global batch at every step of its ramp."""
        if self._mixes_rows:
            return [1]
        config = self.config
        rows = math.gcd(
            *(math.ceil(size / mesh.batch_ranks) for size in config.data.batch_sizes(config.train.global_batch))
        )
        sizes = [size for size in divisors(rows) if size * config.data.seq_len <= MOST_TOKENS_PER_PASS * mesh.cp] or [1]
        steps = MOST_MICRO_BATCH_SIZES - 1
        spread = sorted({round(step * (len(sizes) - 1) / steps) for step in range(steps + 1)})
        return self._options("train.micro_batch", (sizes[index] for index in spread))

    @functools.cached_property
    def _schedules(self) -> dict[int, list[tuple[int, int]]]:
        depths = {mesh.pp for mesh, objection in self._objections.items() if not objection}
        return {stages: self._schedules_for(stages) for stages in depths}

    def _schedules_for(self, stages: int) -> list[tuple[int, int]]:
        """(schedule's index, chunks) pairs. A chunk is left without layers only if the user asks for it."""
        names = self._options("parallel.schedule", schedules.NAMES if stages > 1 else ["1f1b"])
        chosen = {"parallel.schedule", "parallel.chunks", "pp"} & self.fixed.keys()
        pairs = []
        for name, chunks in itertools.product(names, self._options("parallel.chunks", CHUNKS)):
            fewest = schedules.default_chunks(name) if stages > 1 and "parallel.chunks" not in self.fixed else 1
            has_layers = stages * chunks <= self.config.model.layers
            if chunks >= fewest and _takes(name, stages, chunks) and (has_layers or (chosen and chunks == fewest)):
                pairs.append((schedules.NAMES.index(name), chunks))
        return pairs


@functools.lru_cache(maxsize=512)
def _grid(zeros: tuple, sizes: tuple, recomputes: tuple, offloads: tuple, plans: tuple) -> np.ndarray:
    """Every combination of the options. It is cached because many meshes have the same ones."""
    rows = itertools.product(zeros, sizes, recomputes, offloads, plans)
    return np.array([(*row, *plan) for *row, plan in rows], float).T


def _takes(name: str, stages: int, chunks: int) -> bool:
    try:
        schedules.check(name, stages, chunks)
    except InputError:
        return False
    return True
