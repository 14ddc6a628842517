"""The estimate of a step, and how it is shown."""

import dataclasses
from typing import Any

from jaxtrain.analysis.estimate.playback import Playback
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.estimate.stages import Stages, actions_without_work
from jaxtrain.analysis.estimate.tally import TimeSheet
from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.analysis.hlo import ENTRY
from jaxtrain.config import Config
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.pipeline.costs import chunk_loads
from jaxtrain.parallel.traced.flops import keys_in_a_full_row, layer_loads, model_flops_per_token
from jaxtrain.planner import Cluster
from jaxtrain.planner.hardware.kernel_rates import KNOWN_ERROR
from jaxtrain.planner.hardware.rates import peak_flops
from jaxtrain.text import amount, size, table

COSTLIEST = 10


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Per GPU and step. Where pipeline stages differ, the figures are their means."""

    tally: TimeSheet
    profile: str
    tokens: float
    model_flops: float
    peak_flops: float
    busiest_rank: float = 1.0
    """The rows of the `ep` rank that gets the most, over the even share."""

    @property
    def step_time_s(self) -> float:
        return self.tally.seconds

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens / self.step_time_s

    @property
    def mfu(self) -> float:
        return self.model_flops / self.step_time_s / self.peak_flops

    @property
    def parts(self) -> dict[str, float]:
        return _largest_first(self.tally.parts)

    @property
    def kernels(self) -> int:
        return round(self.tally.counts["kernels"])

    @property
    def flops(self) -> int:
        return round(self.tally.counts["flops"])

    @property
    def other_traffic_bytes(self) -> int:
        """What the kernels other than matmuls and attention read and write."""
        return round(self.tally.counts["other_traffic_bytes"])

    @property
    def transfers(self) -> list[dict[str, Any]]:
        return [
            link._asdict() | {"seconds": seconds, "exposed_seconds": self.tally.exposed_seconds[link]}
            for link, seconds in _largest_first(self.tally.transfer_seconds).items()
        ]

    def costliest(self, count: int = COSTLIEST) -> list[dict[str, Any]]:
        return [
            operation._asdict() | {"seconds": seconds, "calls": self.tally.calls_by_operation[operation]}
            for operation, seconds in list(_largest_first(self.tally.seconds_by_operation).items())[:count]
        ]

    def to_json(self) -> dict[str, Any]:
        names = "step_time_s tokens_per_s_per_gpu mfu parts kernels flops model_flops other_traffic_bytes"
        figures = {name: getattr(self, name) for name in (*names.split(), "busiest_rank", "transfers", "profile")}
        return figures | {"costliest": self.costliest()}

    def text(self, operations: int = COSTLIEST) -> str:
        def time(seconds: float) -> tuple[str, str]:
            return f"{seconds * 1e3:,.1f}", f"{seconds / self.step_time_s:.1%}"

        parts = [(part, *time(seconds)) for part, seconds in self.parts.items()]
        links = [
            (
                it["kind"],
                " × ".join(it["axes"]),
                time(it["seconds"])[0],
                f"{1 - it['exposed_seconds'] / it['seconds']:.0%}",
            )
            for it in self.transfers
        ]
        costliest = [
            (it["what"], it["source"], f"{it['calls']:,.0f}", *time(it["seconds"])) for it in self.costliest(operations)
        ]
        skew = f" The busiest rank's experts get {self.busiest_rank:.2f} times the even share."
        sections = [
            f"An estimate, not a measurement, at the rates of the {self.profile} profile and with one document a row:\n"
            f"{self.step_time_s:,.3f} s a step, {self.tokens_per_s_per_gpu:,.0f} tokens/s a GPU, MFU {self.mfu:.1%}."
            f"{skew * (self.busiest_rank > 1)}\nA GPU runs {self.kernels:,} kernels and "
            f"{amount(self.flops, ('', 'k', 'M', 'G', 'T', 'P', 'E'))} FLOP, {self.flops / self.model_flops:.2f} times "
            f"the model's. Its other kernels move {size(self.other_traffic_bytes)}.\n{KNOWN_ERROR}",
            table(("where the time goes", "ms", "share"), parts, "<>>"),
            table(("transfer", "over", "ms on the link", "hidden"), links, "<<>>") if links else "",
            table(("costliest operations", "line", "calls", "ms", "share"), costliest, "<<>>>"),
        ]
        return "\n\n".join(filter(None, sections))


def estimate_step(schedule: GpuProgram, config: Config, cluster: Cluster) -> Estimate:
    """`schedule` is `config`'s step. Raises `CannotPrice` if it holds an operation whose cost is not known."""
    model, mesh, length, stages = config.model, config.mesh, config.data.seq_len, None
    routing = Routing.skewed(model.experts, mesh.ep, model.depth)
    if mesh.pp > 1:
        layout = Layout(config)
        loads = chunk_loads(layer_loads(model, config.tuning, length), layout.layers_by_chunk)
        stages = Stages(config.table_for(config.train.global_batch), loads, config.ends)
        stages.check(schedule, actions_without_work(layout.blueprint))
    tokens = config.train.global_batch * length / mesh.devices
    return Estimate(
        Playback(schedule, cluster, routing, stages).play(ENTRY),
        cluster.name,
        tokens,
        tokens * model_flops_per_token(model, keys_in_a_full_row(model, length), config.tuning, length),
        peak_flops(cluster, config.train.precision),
        routing.busiest,
    )


def _largest_first(sums: dict[Any, float]) -> dict[Any, float]:
    return {key: float(value) for key, value in sorted(sums.items(), key=lambda item: -item[1]) if value > 1e-12}
