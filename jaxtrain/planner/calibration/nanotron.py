"""A model of nanotron, the trainer behind the playbook's runs. It shares only the hardware with jaxtrain's model.

nanotron launches every kernel from Python, puts the embedding on the first stage and the head on the last, runs
1F1B with sequence parallelism, and keeps 20 bytes per parameter.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.config import Config, ModelConfig
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.planner.hardware import rates
from jaxtrain.planner.hardware.profiles import GIB, Cluster, Nanotron

BF16 = 2
# bf16 weights and gradients, and the fp32 gradient sum; then master weights and Adam's moments, which ZeRO-1 shards.
REPLICATED_BYTES, OPTIMIZER_BYTES = 8, 12
# Two gathers and two scatters in each direction, and backward gathers each block's input again.
COLLECTIVES_PER_LAYER = 10
WEIGHTS_PER_LAYER = 6
# Reading a weight in three matmuls, and adding its gradient to the fp32 sum.
WEIGHT_TRAFFIC = 16
# Kernel launches on the host overlap with the GPU's work, but not perfectly. See `rates.longer_of`.
HIDING_SHARPNESS = 6


class Forecasts(NamedTuple):
    tokens_per_s_per_gpu: Values
    peak_gib: Values
    """What PyTorch reserves on the first stage."""
    needed_gib: Values
    """The part of it that the allocator cannot give back."""


@dataclasses.dataclass(frozen=True)
class Jobs:
    """Many runs: each field is an array with one entry for each."""

    dp: Values
    tp: Values
    pp: Values
    zero: Values
    tokens: Values
    micro_batches: Values
    seq_len: Values
    layers: Values
    hidden: Values
    mlp: Values
    vocab: Values
    tied: Values
    layer_weights: Values
    first_layers: Values
    most_layers: Values
    last_layers: Values

    @classmethod
    def of(cls, configs: Sequence[Config]) -> "Jobs":
        def facts(config: Config) -> tuple[float, ...]:
            mesh, model, length = config.mesh, config.model, config.data.seq_len
            layout = (mesh.dp, mesh.tp, mesh.pp, config.parallel.zero, config.micro_batch * length)
            shape = (model.layers, model.hidden, model.mlp, model.vocab, model.tied, _layer_weights(model))
            return (*layout, config.micro_batches, length, *shape, *_stage_layers(model, mesh.pp))

        return cls(*np.array([facts(config) for config in configs], float).T)

    @functools.cached_property
    def gpus(self) -> Values:
        return self.dp * self.tp * self.pp

    @functools.cached_property
    def parameters(self) -> Values:
        """On a rank of the first stage."""
        tables = np.where((self.pp == 1) & (self.tied == 0), 2, 1)
        return (self.first_layers * self.layer_weights + tables * self.vocab * self.hidden) / self.tp

    @functools.cached_property
    def optimizer_shards(self) -> Values:
        return np.where(self.zero, self.dp, 1)


def unsupported(config: Config) -> str | None:
    """The setting that the playbook's runs never used, if the config has one."""
    departures = {
        f"model.family={config.model.family}": config.model.family != "llama",
        f"cp={config.mesh.cp}": config.mesh.cp > 1,
        f"model.experts={config.model.experts}": config.model.experts > 0 or config.mesh.ep > 1,
        f"zero={config.parallel.zero}": config.parallel.zero > 1,
        f"schedule={config.parallel.schedule}": config.parallel.schedule != "1f1b",
        f"recompute={config.train.recompute}": config.train.recompute != "none",
        f"precision={config.train.precision}": config.train.precision != "bf16",
    }
    return next((setting for setting, departs in departures.items() if departs), None)


def predict(jobs: Jobs, cluster: Cluster) -> Forecasts:
    fit = cluster.nanotron or Nanotron()
    layer, head = _layer_times(jobs, cluster, fit)
    needed, cached = _memory(jobs, fit, host_lead=1 / (1 + (layer.host / layer.gpu) ** HIDING_SHARPNESS))
    memory = cluster.gpu.memory_gib
    peak = np.minimum(needed + cached, fit.cache_limit * memory + np.maximum(needed - fit.usable_memory * memory, 0))
    # With memory full, the allocator waits for the GPU, frees its cache, and soon fills it again.
    overflow = np.clip(needed + cached - fit.usable_memory * memory, 0, cached) / memory
    flushes = jobs.micro_batches * fit.flush_s * np.sqrt(overflow)
    step = _pipeline_seconds(jobs, cluster, fit, layer, head) + flushes + _update_seconds(jobs, cluster, fit)
    return Forecasts(jobs.tokens * jobs.micro_batches / (jobs.tp * jobs.pp) / step, peak, needed)


def _layer_weights(model: ModelConfig) -> int:
    return (
        sum(weight.size for weight in blueprint_of(model).weights.values() if weight.role == "matrix") // model.layers
    )


@functools.cache
def _stage_layers(model: ModelConfig, stages: int) -> tuple[int, int, int]:
    """The layers on the first stage, the fullest and the head's. Each stage gets an equal share of FLOPs."""
    layer = model.hidden * (4 * model.heads * model.head_dim + 3 * model.mlp)
    total = model.layers * layer + model.vocab * model.hidden
    counts = [0]
    for done in itertools.accumulate([layer] * model.layers):
        counts[-1] += 1
        if done * stages > total * len(counts):
            counts.append(0)
    return counts[0], max(counts), counts[-1]


class _Time(NamedTuple):
    """Forward and backward of one micro-batch."""

    gpu: Values
    host: Values


def _layer_times(jobs: Jobs, cluster: Cluster, fit: Nanotron) -> tuple[_Time, _Time]:
    """The time of one layer, and that of the head with its loss."""
    peak, efficiency, share = rates.peak_flops(cluster, "bf16"), cluster.efficiency, jobs.tokens / jobs.tp
    local = rates.ranks_in_node(cluster, jobs.tp, 1)
    collective = rates.ring_seconds(cluster, BF16 * jobs.tokens * jobs.hidden, jobs.tp, local)
    traffic = fit.layer_traffic * share * jobs.hidden + WEIGHT_TRAFFIC * jobs.layer_weights / jobs.tp
    layer = (
        6 * share * jobs.layer_weights / (peak * efficiency.matmul)
        + 7 * share * jobs.seq_len * jobs.hidden / (peak * efficiency.attention)
        + rates.memory_seconds(cluster, traffic)
        + COLLECTIVES_PER_LAYER * collective
    )
    head = (
        6 * share * jobs.vocab * jobs.hidden / (peak * efficiency.matmul)
        + rates.memory_seconds(cluster, fit.loss_traffic * share * jobs.vocab)
        + 2 * collective
    )
    # A stalled collective holds up the host, so the GPU's work hides behind it.
    stalls = COLLECTIVES_PER_LAYER * (jobs.tp - 1) * rates.stall_seconds(cluster, jobs.gpus)
    host = (fit.layer_launch_ms + fit.tp_launch_ms * (jobs.tp > 1)) * 1e-3 + stalls
    return _Time(layer, host), _Time(head, host)


def _pipeline_seconds(jobs: Jobs, cluster: Cluster, fit: Nanotron, layer: _Time, head: _Time) -> Values:
    crosses = jobs.gpus > cluster.gpus_per_node
    send = rates.send_seconds(cluster, BF16 * jobs.tokens * jobs.hidden / jobs.tp, crosses)
    exchange = 2 * (jobs.pp > 1) * (send + rates.stall_seconds(cluster, jobs.gpus))

    def stage(layers: Values, heads: int) -> Values:
        gpu, host = layers * layer.gpu + heads * head.gpu, layers * layer.host + heads * head.host
        return rates.longer_of(gpu, host, HIDING_SHARPNESS) + exchange

    last = stage(jobs.last_layers, 1)
    slowest = np.maximum(stage(jobs.most_layers, 0), last)
    every_stage = last + stage(jobs.layers - jobs.last_layers, 0) + np.maximum(jobs.pp - 2, 0) * exchange
    return jobs.micro_batches * slowest + fit.bubble * (every_stage - slowest)


def _update_seconds(jobs: Jobs, cluster: Cluster, fit: Nanotron) -> Values:
    local, stall = rates.ranks_in_node(cluster, jobs.dp, jobs.tp), rates.stall_seconds(cluster, jobs.gpus)
    all_reduce = 2 * rates.ring_seconds(cluster, FP32 * jobs.parameters, jobs.dp, local, tree=True)
    all_gather = rates.ring_seconds(cluster, BF16 * jobs.parameters, jobs.dp, local)
    handshakes = (jobs.dp - 1) * (jobs.first_layers * WEIGHTS_PER_LAYER + 2)
    zero_0 = all_reduce * fit.exposed_all_reduce + handshakes * fit.bucket_stalls * stall
    zero_1 = all_reduce + all_gather + handshakes * fit.broadcast_us * 1e-6
    table = FP32 * jobs.vocab * jobs.hidden / jobs.tp
    tie = jobs.tied * (jobs.pp > 1) * rates.send_seconds(cluster, table, jobs.gpus > cluster.gpus_per_node)
    optimizer = rates.memory_seconds(cluster, fit.optimizer_traffic * jobs.parameters / jobs.optimizer_shards)
    return np.where(jobs.zero, zero_1, zero_0) + tie + optimizer + jobs.gpus * (fit.rank_sync_us * 1e-6 + stall)


def _memory(jobs: Jobs, fit: Nanotron, host_lead: Values) -> tuple[Values, Values]:
    """GiB that the first stage needs, and GiB of gathered sequences that are free but still cached."""
    buckets = fit.bucket_bytes * ((jobs.dp > 1) & (jobs.zero == 0))
    state = jobs.parameters * (REPLICATED_BYTES + buckets + OPTIMIZER_BYTES / jobs.optimizer_shards)
    in_flight, share = np.minimum(jobs.micro_batches, jobs.pp), jobs.tokens / jobs.tp
    saved = in_flight * jobs.first_layers * share * (fit.activation_bytes * jobs.hidden + 3 * BF16 * jobs.mlp)
    logits = (jobs.pp == 1) * fit.logit_bytes * share * jobs.vocab
    # PyTorch reuses an all-gather's buffer only after the all-gather has run. So buffers pile up when the host runs
    # ahead of the GPU, and in a deep pipeline's warm-up.
    queued = host_lead * np.sqrt(in_flight) + np.maximum(in_flight - 2, 0)
    cached = (jobs.tp > 1) * queued * fit.gathered_bytes * jobs.first_layers * jobs.tokens * jobs.hidden
    return (state + saved + logits) / GIB + fit.workspace_gib, cached / GIB
