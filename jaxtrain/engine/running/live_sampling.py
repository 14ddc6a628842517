"""Samples from a run's weights as they are now, wherever its layout has them."""

import math
from collections.abc import Callable, Collection, Sequence

import jax

from jaxtrain.engine.starting.free_memory import free_bytes
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.model.weights import Weights
from jaxtrain.objectives.objective import Reply
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.scheduling import Request
from jaxtrain.sampling.working_weights import WorkingWeights
from jaxtrain.step.program import StepProgram

# ZeRO-3's weights are gathered once for all tokens, if they then take at most this share of the free memory.
GATHERED_SHARE = 0.5


class LiveSampler:
    """For one layout. It holds memory only while it samples."""

    def __init__(self, program: StepProgram, demand: Demand, stop_ids: Collection[int]) -> None:
        self.program, config, placement = program, program.config, program.placement
        free, self._working = free_bytes(list(program.mesh.devices.flat)), WorkingWeights(placement)
        if config.parallel.zero == 3 and _bytes_of(self._working) > GATHERED_SHARE * free:
            self._working = WorkingWeights(placement, stays_sharded=True)
        self.longest_prompt = demand.longest_prompt
        room, experts = free - _bytes_of(self._working), ExpertMethods(program.lineup.grouped_matmul)
        self._sampler = Sampler(
            placement, self._working, demand, Decoding(), stop_ids, free_bytes=room, experts=experts
        )

    def sample(
        self, weights: Weights, requests: Sequence[Request], temperature: float, on_progress: Callable[[], None]
    ) -> list[list[Reply]]:
        return self._sampler.sample(self._working.of(weights.__getitem__), requests, temperature, None, on_progress)


def _bytes_of(working: WorkingWeights) -> int:
    """On one device."""
    return sum(
        math.prod(it.sharding.shard_shape(it.shape)) * it.dtype.itemsize for it in jax.tree.leaves(working.structs)
    )
