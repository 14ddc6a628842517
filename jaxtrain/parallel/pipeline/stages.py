"""Which layers each pipeline stage holds, and where they lie in their group's stacked weights.

The layers are dealt out in order, in chunks of nearly equal work, whatever their groups. All devices run one program,
so each has as many slots for a group as the fullest chunk needs. The others stay spare.

Groups whose layers alternate form a *band*. A chunk runs a band in *rounds*: a round visits each group in turn for its
next layers, and another round starts wherever the pattern returns to an earlier group.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxtrain import schedules
from jaxtrain.settings.run import Config

Chunk = tuple[int, int]
"""A stage, and the number of one of its chunks."""
Groups = Mapping[str, Sequence[int]]
"""Each group's layers, with the groups in the order of their first."""


@dataclasses.dataclass(frozen=True, eq=False)
class LayerSlots:
    """Of one group."""

    layers: np.ndarray
    """[stage, chunk, slot]: the layer's number in the model, or -1 where the slot is spare. Those come last."""
    chunks: range
    """The chunks that `layers` covers. No stage has a layer of this group in the others."""
    per_round: np.ndarray
    """[stage, chunk, round]: how many of its layers run in each round, for all chunks."""
    share_of_band: float = 1

    @property
    def depth(self) -> int:
        """The slots of one chunk."""
        return self.layers.shape[2]

    @property
    def slots_per_stage(self) -> int:
        return self.layers[0].size

    @property
    def rounds(self) -> int:
        return self.per_round.shape[2]

    @property
    def in_every_chunk(self) -> bool:
        return bool(self.per_round.sum(2).all())

    def recomputation(self, config: Config) -> list[tuple[str, range]]:
        """Each kind of recomputation, and the slots of a chunk that it applies to."""
        mode, layers = config.train.recompute, config.train.recompute_layers
        if not layers:
            return [(mode, range(self.depth))]
        edge = int(recomputed_slots(layers, config.chunks, self.share_of_band, self.depth))
        spans = ("full", range(edge)), ("none" if mode == "full" else mode, range(edge, self.depth))
        return [(kind, slots) for kind, slots in spans if slots]


def recomputed_slots(layers: ArrayLike, chunks: ArrayLike, share_of_band: ArrayLike, depth: ArrayLike) -> np.ndarray:
    """A stage's chunks share `train.recompute_layers`, and so do the groups of a band."""
    return np.minimum(np.ceil(np.ceil(np.divide(layers, chunks)) * np.asarray(share_of_band)), depth)


@functools.lru_cache(maxsize=1024)
def deal_layers(layers: int, schedule: str, stages: int, chunks: int, head_layers: int = 0) -> dict[Chunk, range]:
    """The last chunk gets up to `head_layers` fewer."""
    order = schedules.placement(schedule, stages, chunks)
    while head_layers * len(order) > layers + head_layers:
        head_layers -= 1
    fewest, extra = divmod(layers + head_layers, len(order))
    # The extra layers are spread over the stages, so that none gets two before each has one.
    fuller = set(sorted(order, key=lambda chunk: chunk[::-1])[:extra])
    dealt, start = {}, 0
    for chunk in order:
        dealt[chunk] = range(start, start := min(start + fewest + (chunk in fuller), layers))
    return dealt


def bands_of(groups: Groups) -> list[list[str]]:
    bands: list[list[str]] = []
    last = -1
    for name, layers in groups.items():
        if layers[0] > last:
            bands.append([])
        bands[-1].append(name)
        last = max(last, layers[-1])
    return bands


def slots_of(groups: Groups, dealt: Mapping[Chunk, Sequence[int]]) -> dict[str, LayerSlots]:
    shape = tuple(1 + np.max(list(dealt), 0))
    found = {}
    for band in bands_of(groups):
        kinds = {layer: kind for kind, name in enumerate(band) for layer in groups[name]}
        rounds = {
            chunk: list(_rounds(kinds[layer] for layer in held if layer in kinds)) for chunk, held in dealt.items()
        }
        counts = np.zeros((len(band), *shape, 1 + max(number for each in rounds.values() for _, number in each)), int)
        for chunk, visits in rounds.items():
            for kind, number in visits:
                counts[kind, *chunk, number] += 1
        for name, per_round in zip(band, counts, strict=True):
            layers = np.full((*shape, per_round.sum(2).max()), -1, np.int32)
            for chunk, held in dealt.items():
                layers[chunk][: per_round[chunk].sum()] = [layer for layer in groups[name] if layer in held]
            used = np.flatnonzero(per_round.any((0, 2)))
            chunks = range(used[0], used[-1] + 1)
            found[name] = LayerSlots(layers[:, chunks], chunks, per_round, len(groups[name]) / len(kinds))
    return found


def _rounds(kinds: Iterable[int]) -> Iterable[tuple[int, int]]:
    """Each layer's kind, and the round in which it runs."""
    number, before = 0, -math.inf
    for kind in kinds:
        number, before = number + (kind < before), kind
        yield kind, number
