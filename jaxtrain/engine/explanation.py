"""What a layout does, found by compiling its step without allocating anything."""

import dataclasses
import math
from typing import Any

from jaxtrain import schedules
from jaxtrain.analysis import counting
from jaxtrain.config import Config
from jaxtrain.engine import devices
from jaxtrain.engine.gpu_target import TargetReport, compile_for
from jaxtrain.families.registry import blueprint_of
from jaxtrain.job import xla
from jaxtrain.methods.lineup import Lineup
from jaxtrain.parallel.layout import Layout, Split
from jaxtrain.step.losses import OwnLoss
from jaxtrain.step.own_optimizer import MakeOptimizer
from jaxtrain.step.program import StepProgram
from jaxtrain.text import amount, size, table


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Per device and per step."""

    config: Config
    state_bytes: int
    """Master weights and optimizer state."""
    temp_bytes: int
    """All else at its peak: working weights, gradients, activations and buffers."""
    counts: counting.Counts
    target: TargetReport | None = None
    """If the step was compiled for a GPU, the memory above is that compiler's."""

    @property
    def table(self) -> schedules.Table:
        return self.config.table_for(self.config.train.global_batch)

    def to_json(self) -> dict[str, Any]:
        config, table = self.config, self.table
        return {
            "mesh": config.mesh.sizes,
            "parameters": blueprint_of(config.model).parameter_count,
            "weights": {
                name: {
                    "shape": split.weight.shape,
                    "axes": split.weight.axes,
                    "sharding": [counting.users_axes(axes) for axes in split.spec],
                    "shard_shape": split.shard_shape,
                }
                for name, split in Layout(config).splits.items()
            },
            "memory": {"state_bytes": self.state_bytes, "temp_bytes": self.temp_bytes},
            "flops": round(self.counts.flops),
            "collectives": [
                dataclasses.asdict(entry) | {"count": _tidy(entry.count), "bytes": round(entry.bytes)}
                for entry in self.counts.collectives
            ],
            "schedule": {
                "name": table.name,
                "micro_batch": config.micro_batch,
                "micro_batches": table.micro_batches,
                "chunks": table.chunks,
                "idle_fraction": schedules.idle_fraction(table),
            },
            "target": self.target and self.target.to_json(),
        }

    def __str__(self) -> str:
        config, model = self.config, self.config.model
        weights = [
            (name, _shape(split.weight.shape), _sharding(split), _shape(split.shard_shape), _master_size(split))
            for name, split in Layout(config).splits.items()
        ]
        calls = [
            (entry.kind, " × ".join(entry.axes), f"{_tidy(entry.count):,}", size(entry.bytes))
            for entry in self.counts.collectives
        ]
        memory = [
            ("master weights and optimizer state", size(self.state_bytes)),
            ("working weights, gradients, activations, buffers", size(self.temp_bytes)),
            ("total", size(self.state_bytes + self.temp_bytes)),
        ]
        widened = config.train.precision != "fp32" and not self.target
        parts = [
            f"{model.source_name}: {amount(blueprint_of(model).parameter_count)} parameters "
            f"on {config.mesh} ({config.mesh.devices:,} in all), ZeRO-{config.parallel.zero}, "
            f"{config.train.precision}, recompute {config.train.recomputation}\n"
            f"A step is {config.train.global_batch:,} sequences of {config.data.seq_len:,} tokens; each rank runs "
            f"{config.micro_batches:,} × {config.micro_batch} of them{', padding included' * config.needs_padding}.",
            table(("weight", "shape", "split", "on a device", "fp32"), weights, "<<<<>"),
            table(("memory per device", ""), memory, "<>")
            + "\nThe CPU compiler's figures. It widens 16-bit values, so use --target h100 for a GPU's." * widened,
            f"Matmuls per device and step: {amount(self.counts.flops, ('', 'k', 'M', 'G', 'T', 'P', 'E'))} FLOP",
            table(("collective", "over", "calls a step", "bytes"), calls, "<<>>") if calls else "No collectives.",
        ]
        if config.mesh.pp > 1:
            parts.append(schedules.draw(self.table))
        if self.target:
            parts.append("\n".join(self.target.lines()))
        return "\n\n".join(parts)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def explain(
    config: Config, target: str | None = None, *, optimizer: MakeOptimizer | None = None, loss: OwnLoss | None = None
) -> Explanation:
    """For a resolved config, on simulated devices, whatever hardware this machine has."""
    program = StepProgram(config, devices.simulate(config.mesh.devices), Lineup(), optimizer=optimizer, loss=loss)
    traced = program.trace_step()
    if target:
        report = compile_for(config, target, optimizer=optimizer, loss=loss)
        return Explanation(config, report.state_bytes, report.temp_bytes, counting.count(traced.jaxpr), report)
    # The program never runs, and optimising its machine code would move no buffer.
    memory = traced.lower().compile(program.compiler_options | xla.UNOPTIMISED).memory_analysis()
    assert memory is not None
    return Explanation(config, memory.alias_size_in_bytes, memory.temp_size_in_bytes, counting.count(traced.jaxpr))


def _tidy(count: float) -> int | float:
    return round(count) if math.isclose(count, round(count), rel_tol=1e-4) else round(count, 2)


def _shape(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape))


def _sharding(split: Split) -> str:
    cuts = [
        f"{logical}/{'·'.join(counting.users_axes(axes))}"
        for logical, axes in zip(split.weight.axes, split.spec, strict=True)
        if axes
    ]
    return " ".join(cuts) or "whole"


def _master_size(split: Split) -> str:
    return size(4 * math.prod(split.shard_shape))
