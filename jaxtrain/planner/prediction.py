"""One layout's predicted memory and speed."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config import Config, load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.parallel.overlap.costs import overlap_on_gpus
from jaxtrain.parallel.traced.flops import keys_in_a_full_row, model_flops_per_token
from jaxtrain.planner import display
from jaxtrain.planner.costs.memory import STATE, checkpoint_bytes, host_bytes, memory_parts, pinned_bytes
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.costs.timing import time_parts
from jaxtrain.planner.costs.traffic import step_traffic
from jaxtrain.planner.costs.work import step_flops
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.kernel_rates import KNOWN_ERROR
from jaxtrain.planner.hardware.profiles import GIB, Cluster, load_cluster
from jaxtrain.text import size

# Below this share of the step, no overhead deserves to be called the bottleneck.
NOTABLE_SHARE = 0.1
CAUSES = {
    "dp": "moving weights and gradients (dp)",
    "tp": "tensor-parallel collectives",
    "cp": "exchanging keys and values (cp)",
    "pp": "transfers between pipeline stages",
    "ep": "sending tokens to experts (ep)",
    "host": "copies to and from the host",
    "idle": "the pipeline's idle time",
}
LAYOUT_KEYS = ("parallel.zero", "train.micro_batch", "train.recompute")


@dataclasses.dataclass(frozen=True)
class Prediction(display.Displayed):
    """Per device and per step."""

    config: Config
    cluster: Cluster
    memory: dict[str, int]
    """Bytes by part."""
    time: dict[str, float]
    """Seconds by part: `compute`, each axis's exposed communication, copies to the `host`, and `idle` time."""
    flops: float
    """The matmuls' FLOPs, including recomputed and masked work."""
    collective_bytes: float
    run: tuple[str, ...] | None = None
    """The arguments that gave the config before the planner chose a layout, if it came from a command line."""
    host_bytes: int = 0
    """What `train.offload` keeps in the host's memory."""
    pinned_bytes: int = 0
    """The pool of pinned host memory that offloading needs."""
    saved_bytes: int = 0
    """The host memory that saving a checkpoint needs on top of that."""
    flags: Sequence[str] = ()
    """What else the printed command needs, such as `--import`."""

    @property
    def state_bytes(self) -> int:
        return sum(self.memory[part] for part in STATE)

    @property
    def peak_bytes(self) -> int:
        return round(sum(self.memory.values()) * self.cluster.memory_scale)

    @property
    def peak_gib(self) -> float:
        return self.peak_bytes / GIB

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.cluster.usable_bytes

    @property
    def step_time_s(self) -> float:
        return sum(self.time.values())

    @property
    def tokens_per_s_per_gpu(self) -> float:
        config = self.config
        return config.train.global_batch * config.data.seq_len / config.mesh.devices / self.step_time_s

    @property
    def mfu(self) -> float:
        model, length = self.config.model, self.config.data.seq_len
        flops = model_flops_per_token(model, keys_in_a_full_row(model, length), self.config.tuning, length)
        return flops * self.tokens_per_s_per_gpu / rates.peak_flops(self.cluster, self.config.train.precision)

    @property
    def bottleneck(self) -> str:
        worst = max(CAUSES, key=self.time.__getitem__)
        if (share := self.time[worst] / self.step_time_s) >= NOTABLE_SHARE:
            return f"{CAUSES[worst]}: {share:.0%} of the step"
        again = ", with recomputation" if self.config.train.recomputation not in ("none", "selective") else ""
        return f"compute{again}: {self.time['compute'] / self.step_time_s:.0%} of the step"

    @property
    def command(self) -> str:
        config = self.config
        run = self.run if self.run is not None else _preset_arguments(config)
        before = _settings(load_config(*run))
        wanted = _settings(config) | {"train.micro_batch": config.micro_batch}
        named = {
            *LAYOUT_KEYS,
            *["parallel.schedule"] * (config.mesh.pp > 1),
            *["parallel.context"] * (config.mesh.cp > 1),
            *["parallel.tp_overlap"]
            * ("parallel.tp_overlap" not in config.unset and config.mesh.tp * config.mesh.ep > 1),
        }
        changes = [f"{key}={_text(value)}" for key, value in wanted.items() if key in named or value != before.get(key)]
        kept = [part for part in run if part.partition("=")[0] not in {change.partition("=")[0] for change in changes}]
        return shlex.join(["jaxtrain", "train", *kept, "--mesh", str(config.mesh), *changes, *self.flags])

    def to_json(self) -> dict[str, Any]:
        config = self.config
        return {
            "mesh": config.mesh.sizes,
            **config.parallel.model_dump(),
            "tp_overlap": overlap_on_gpus(config),
            "chunks": config.chunks,
            "micro_batch": config.micro_batch,
            "micro_batches": config.micro_batches,
            "recompute": config.train.recompute,
            "recompute_layers": config.train.recompute_layers,
            "offload": config.train.offload,
            "memory_bytes": self.memory,
            "host_bytes": self.host_bytes,
            "time_s": self.time,
            **{
                name: getattr(self, name)
                for name in (
                    *("state_bytes", "peak_gib", "fits", "step_time_s", "tokens_per_s_per_gpu", "mfu"),
                    *("flops", "collective_bytes", "bottleneck", "command"),
                )
            },
        }

    def blocks(self) -> list[display.Paragraph]:
        verdict = "fits in" if self.fits else "does not fit in"
        return [
            f"{self.summary()} on {self.cluster.name}: {self.tokens_per_s_per_gpu:,.0f} tokens/s per GPU, "
            f"MFU {self.mfu:.1%}; {self.peak_gib:.1f} GiB {verdict} {self.cluster.usable_bytes / GIB:.1f}.",
            *self.details(),
            *basis(self.config, self.cluster),
        ]

    def summary(self) -> str:
        config, shown = self.config, self.shown_settings
        rows = config.padded_rows(config.train.global_batch)
        parts = [str(config.mesh), f"ZeRO-{shown['zero']}", shown["schedule"], shown["context"]]
        parts += [f"recompute {shown['recompute']}", shown["offload"] and f"offload {shown['offload']}"]
        parts += [shown["tables"] and f"tables {shown['tables']}", shown["overlap"] and f"overlap {shown['overlap']}"]
        parts += [f"batch padded to {rows:,}" * (rows > config.train.global_batch)]
        return ", ".join(filter(None, parts))

    @property
    def shown_settings(self) -> dict[str, str]:
        """A short text for each searched setting. It is empty if the setting has no effect on this mesh."""
        config, parallel = self.config, self.config.parallel
        return {
            "zero": f"{parallel.zero}" + f" in groups of {parallel.zero_group}" * bool(parallel.zero_group),
            "micro-batches": f"{config.micro_batches} of {config.micro_batch}",
            "recompute": config.train.recomputation,
            "offload": config.train.offload * (config.train.offload != "none"),
            "schedule": (parallel.schedule + f" ×{config.chunks}" * (config.chunks > 1)) * (config.mesh.pp > 1),
            "context": parallel.context * (config.mesh.cp > 1),
            "tables": parallel.tables * config.ends.embedding,
            "overlap": {False: "", True: "halves", "unsplit": "unsplit"}[overlap_on_gpus(config)]
            * (config.mesh.tp * config.mesh.ep > 1),
        }

    def details(self) -> list[display.Paragraph]:
        memory = (f"{part.replace('_', ' ')} {size(held)}" for part, held in self.memory.items())
        time = (f"{part} {seconds:.3g}" for part, seconds in self.time.items() if seconds)
        return [
            f"  memory: {', '.join(memory)}" + f"; on the host {size(self.host_bytes)}" * bool(self.host_bytes),
            f"  seconds: {', '.join(time)}",
            f"  bottleneck: {self.bottleneck}",
            display.Code(self.command),
        ]


def predict(config: Config, cluster: str | Path | Cluster = "h100") -> Prediction:
    """jaxtrain's memory and speed with exactly this config, whether it fits or not."""
    if config.mesh.auto:
        raise InputError("A prediction needs a mesh, such as dp=8,tp=8; `plan` chooses one.")
    return predict_all([resolve(config.for_platform("gpu"))], load_cluster(cluster))[0]


def predict_all(configs: Sequence[Config], cluster: Cluster, run: tuple[str, ...] | None = None) -> list[Prediction]:
    """For resolved configs that differ only in their layout."""
    steps = Steps.of(configs, cluster)
    memory, time, flops = memory_parts(steps), time_parts(steps, cluster), step_flops(steps)
    moved = sum((sent for _, sent in step_traffic(steps)), 0 * flops)
    on_host = host_bytes(steps), pinned_bytes(steps), checkpoint_bytes(steps)
    return [
        Prediction(
            config,
            cluster,
            {part: round(sizes[row]) for part, sizes in memory.items()},
            {part: float(seconds[row]) for part, seconds in time.items()},
            float(flops[row]),
            float(moved[row]),
            run,
            *(round(sizes[row]) for sizes in on_host),
        )
        for row, config in enumerate(configs)
    ]


def basis(config: Config, cluster: Cluster) -> list[str]:
    """The lines that tell the user where the figures come from."""
    precision = config.train.precision
    return [
        f"Predicted, not measured: a traced layer's counts at the rates of the {cluster.name} profile.",
        f"{KNOWN_ERROR} A plan is a few percent from that estimate.",
        *[f"The profile's source: {cluster.source}"] * bool(cluster.source),
        f"MFU is of the {precision} peak, {rates.peak_flops(cluster, precision) / 1e12:,.0f} TFLOP/s, "
        "with one document a row.",
    ]


def _preset_arguments(config: Config) -> tuple[str, ...]:
    model = config.model
    if model.like:  # A key that is left out may follow the others, so each that the user gave stays.
        given = {key: value for key, value in _settings(config).items() if key not in config.unset}
        return tuple(f"{key}={_text(value)}" for key, value in given.items() if key.startswith("model."))
    if model.family != load_config(f"model.preset={model.preset or 'tiny'}").model.family and not model.init_from:
        return f"model.preset={model.preset}", f"model.family={model.family}"
    return (f"model.init_from={model.init_from}" if model.init_from else f"model.preset={model.preset or 'tiny'}",)


def _settings(config: Config) -> dict[str, Any]:
    sections = config.model_dump(mode="json", exclude={"version", "mesh"})
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
