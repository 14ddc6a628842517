"""Samples replies to many prompts on a mesh. Every process makes the same calls, and gets all the replies."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.kernels.cached_attention import CachedAttention
from jaxtrain.methods.decoding import cached_attention_for
from jaxtrain.objectives.objective import Reply
from jaxtrain.parallel.expert.operations import ExpertMethods
from jaxtrain.parallel.placement import Placement
from jaxtrain.sampling.caches import STRETCH
from jaxtrain.sampling.decodable import check_can_decode
from jaxtrain.sampling.drawing import Drawing
from jaxtrain.sampling.forward import Forward
from jaxtrain.sampling.programs import RANKS, Programs
from jaxtrain.sampling.scheduling import Request, Schedule
from jaxtrain.sampling.working_weights import Working, WorkingWeights
from jaxtrain.settings.run import MOST_SLOTS
from jaxtrain.text import size

# A row of this many tokens keeps the matmuls busy.
PREFILL_TOKENS = 512
# The host hears from the devices at least this often.
STEPS_AT_ONCE = 64
# The rest of the free memory is for a prefill's activations and the logits.
CACHE_SHARE = 0.6
# Lengths are rounded up to this, so that like requests find a compiled program.
_MULTIPLE = 32


class Demand(NamedTuple):
    """What a sampler is compiled for."""

    replies: int
    prompt_tokens: int
    """Of all prompts together."""
    longest_prompt: int
    longest_text: int
    group: int = 1
    """The replies to one prompt."""

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Demand":
        prompts, counts = [len(it.prompt) for it in requests], [it.replies for it in requests]
        longest = max(len(it.prompt) + it.max_tokens for it in requests)
        return cls(sum(counts), sum(prompts), max(prompts), longest, max(counts))


class Sampler:
    """`free_bytes` is what each device has left beside the working weights, and `batch` the most replies at a time."""

    def __init__(
        self,
        placement: Placement,
        working: WorkingWeights,
        demand: Demand,
        how: Decoding,
        stop_ids: Collection[int],
        *,
        known_ids: int | None = None,
        batch: int | None = None,
        free_bytes: float = math.inf,
        experts: ExpertMethods | None = None,
        attention: CachedAttention | None = None,
    ) -> None:
        layout, length = placement.layout, _rounded_up(demand.longest_text, _MULTIPLE)
        mesh, vocab = layout.config.mesh, layout.config.model.vocab
        attention = attention or cached_attention_for(layout.config, placement.mesh)
        forward = Forward(placement, working, length, experts or ExpertMethods(), attention)
        check_can_decode(forward.blueprint, length)
        self._ranks, self._stretch = layout.ranks(RANKS), STRETCH if forward.recurs else 1
        self._by_rank = NamedSharding(placement.mesh, PartitionSpec(RANKS))
        busy = min(PREFILL_TOKENS, math.ceil(demand.prompt_tokens / self._ranks))
        self._row = _rounded_up(max(demand.longest_prompt, busy), math.lcm(_MULTIPLE, mesh.tp))
        drawing = Drawing(how, min(known_ids or vocab, vocab), layout.splits[forward.blueprint.head].spec[0])
        wanted = _rounded_up(math.ceil(demand.replies / self._ranks), demand.group)
        wanted = min(wanted, math.ceil(batch / self._ranks) if batch else MOST_SLOTS)
        # `tp` splits the slots between blocks. Under `cp`, the layers expect a row of two halves.
        slots = _slots_that_fit(forward, wanted, math.lcm(mesh.tp, min(mesh.cp, 2)), free_bytes)
        self.programs = Programs(forward, drawing, tuple(stop_ids), slots)

    def sample(
        self,
        weights: Working,
        requests: Sequence[Request],
        temperature: float,
        on_token: Callable[[int], None] | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> list[list[Reply]]:
        """Each request's replies. `on_token` is for a single reply, and is given each token as it is drawn."""
        programs, replies = self.programs, [dict[int, Reply]() for _ in requests]
        schedule = Schedule(requests, self._ranks, programs.slots, self._row, self._stretch)
        state, steps = programs.blank(), np.int32(1 if on_token else STEPS_AT_ONCE)
        while not schedule.is_done:
            for admission in schedule.admissions():
                state = programs.admit(weights, state, jax.tree.map(self._placed, admission))
            state, seen = programs.advance(
                weights, state, np.float32(temperature), steps, np.int32(schedule.fewest_live)
            )
            ids, log_probs, lengths, is_live = jax.device_get(seen)
            on_progress()
            for slot, (index, number) in list(schedule.holders.items()):
                if on_token:
                    on_token(int(ids[slot, lengths[slot] - 1]))
                if not is_live[slot]:
                    span = slot, slice(len(requests[index].prompt), lengths[slot])
                    own = ids[span].tolist()
                    replies[index][number] = Reply(own, log_probs[span].copy(), own[-1] in programs.stop_ids)
                    del schedule.holders[slot]
        return [[each[number] for number in range(len(each))] for each in replies]

    def _placed(self, by_rank: Any) -> jax.Array:
        return jax.make_array_from_callback(by_rank.shape, self._by_rank, by_rank.__getitem__)


def _slots_that_fit(forward: Forward, wanted: int, multiple: int, free_bytes: float) -> int:
    one_slot = jax.tree.leaves(jax.eval_shape(lambda: forward.blank_cache(1)))
    least = multiple * sum(it.size * it.dtype.itemsize for it in one_slot)
    if least > CACHE_SHARE * free_bytes:
        raise InputError(
            f"the cache for texts of {forward.length:,} tokens needs {size(least)} on each device, which has room for "
            f"{size(max(CACHE_SHARE * free_bytes, 0))}. Ask for fewer tokens, or spread the model with pp."
        )
    return multiple * int(min(math.ceil(wanted / multiple), CACHE_SHARE * free_bytes / max(least, 1)))


def _rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple
