"""Puts a model for `generate` on its mesh, and continues prompts there."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtrain.config import Config, ModelConfig
from jaxtrain.engine.starting.free_memory import free_bytes
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.objectives.objective import Reply
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import Placement
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.scheduling import Request
from jaxtrain.sampling.working_weights import WorkingWeights

Reader = Callable[[str], Callable[[Any], np.ndarray]]
"""From a weight's name to a function that reads a region of it."""
# Results come in order after so many prompts, so that a long job shows them as it goes.
PROMPTS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Rules:
    how: Decoding
    stop_ids: Sequence[int]
    known_ids: int | None = None
    batch: int | None = None
    switches_rope: bool = False
    """Whether LongRoPE changes to its long factors as a text outgrows the short ones, as in transformers."""


class PlacedModel:
    """Every process makes the same calls."""

    def __init__(self, config: Config, devices: Sequence[Any], reader: Reader) -> None:
        self._config, self._devices = config, devices
        self._samplers: dict[Any, Sampler] = {}
        placement = Placement(Layout(config), devices)
        self._working = working = WorkingWeights(placement)

        def placed(name: str) -> Any:
            is_large = placement.layout.splits[name].weight.low_precision
            return placement.from_regions(name, reader(name), working.dtype if is_large else jnp.float32)

        self._weights = working.of(placed)

    def replies(
        self, requests: Sequence[Request], rules: Rules, on_token: Callable[[int], None] | None = None
    ) -> Iterator[Reply]:
        """One for each, in order."""
        demand = Demand.of(requests)
        for first in range(0, len(requests), PROMPTS_AT_ONCE):
            some = requests[first : first + PROMPTS_AT_ONCE]
            replies = [Reply([], np.zeros(0, np.float32), False)] * len(some)
            for model, until in self._by_length(rules, demand.longest_text):
                left = {index: _rest_of(it, replies[index], until) for index, it in enumerate(some)}
                if left := {index: it for index, it in left.items() if it.max_tokens > 0}:
                    asked = Demand.of(list(left.values())) if model is not self._config.model else demand
                    sampler = self._sampler(model, asked, rules)
                    made = sampler.sample(self._weights, list(left.values()), rules.how.temperature, on_token)
                    for index, (more,) in zip(left, made, strict=True):
                        ids, log_probs, *_ = replies[index]
                        replies[index] = Reply(ids + more.ids, np.append(log_probs, more.log_probs), more.finished)
            yield from replies

    def _by_length(self, rules: Rules, longest: int) -> list[tuple[ModelConfig, int]]:
        """The model, and up to what length it holds."""
        model = self._config.model
        if not (rules.switches_rope and (stretch := model.rope_scaling) and stretch.type == "longrope"):
            return [(model, longest)]
        short, long = (
            model.model_copy(update={"rope_scaling": stretch.model_copy(update={"long": it})}) for it in (False, True)
        )
        return [(short, stretch.original_max_positions + 1), (long, longest)]

    def _sampler(self, model: ModelConfig, demand: Demand, rules: Rules) -> Sampler:
        if (key := (model, demand, repr(rules))) not in self._samplers:
            placement = Placement(Layout(self._config.model_copy(update={"model": model})), self._devices)
            self._samplers[key] = Sampler(
                placement,
                self._working,
                demand,
                rules.how,
                rules.stop_ids,
                known_ids=rules.known_ids,
                batch=rules.batch,
                free_bytes=free_bytes(self._devices),
            )
        return self._samplers[key]


def _rest_of(request: Request, so_far: Reply, until: int) -> Request:
    text = [*request.prompt, *so_far.ids]
    left = 0 if so_far.finished else min(request.max_tokens - len(so_far.ids), until - len(text))
    return request._replace(prompt=text, max_tokens=left)
