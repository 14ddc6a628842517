"""Which layers each pipeline stage holds, and where they lie in their group's stacked weights.

The layers are dealt out in order, in chunks of nearly equal size, whatever their groups. All devices run one program,
so each has the same number of slots for a group: as many as the fullest chunk needs. The others stay spare.
"""

import dataclasses
import functools

from jaxtrain import schedules
from jaxtrain.settings.run import Config

Place = tuple[int, int]
"""A stage, and one of its chunks."""


@dataclasses.dataclass(frozen=True)
class Stacking:
    depth: int
    """The slots of one chunk."""
    chunks: range
    """The chunks in which some stage has a layer of this group. The others have no slots."""
    slot_layers: tuple[int | None, ...]
    """The layer of the model in each slot, ordered by stage and then chunk; None where it is spare."""
    in_every_chunk: bool

    @property
    def slots_per_stage(self) -> int:
        return self.depth * len(self.chunks)


@functools.lru_cache(maxsize=1024)
def deal_layers(layers: int, schedule: str, stages: int, chunks: int) -> dict[Place, range]:
    places = schedules.placement(schedule, stages, chunks)
    fewest, extra = divmod(layers, len(places))
    # Spread the extra layers over the stages, so that none gets two before each has one.
    fuller = set(sorted(places, key=lambda place: place[::-1])[:extra])
    dealt, start = {}, 0
    for place in places:
        dealt[place] = range(start, start := start + fewest + (place in fuller))
    return dealt


def stack_group(group: range, dealt: dict[Place, range]) -> Stacking:
    own = {place: range(max(held.start, group.start), min(held.stop, group.stop)) for place, held in dealt.items()}
    is_whole_model = own == dealt
    used = [chunk for (_, chunk), layers in own.items() if layers or is_whole_model]
    depth, chunks = max(map(len, own.values())), range(min(used), max(used) + 1)
    slots = (
        own[place][offset] if offset < len(own[place]) else None
        for place in sorted(own)
        if place[1] in chunks
        for offset in range(depth)
    )
    return Stacking(depth, chunks, tuple(slots), is_whole_model or all(own.values()))


def recomputation(config: Config, depth: int) -> list[tuple[str, range]]:
    """Each kind of recomputation, and the slots of a chunk that it applies to. A stage's chunks share the layers."""
    mode, layers = config.train.recompute, config.train.recompute_layers
    if not layers:
        return [(mode, range(depth))]
    edge = min(-(-layers // config.chunks), depth)
    parts = ("full", range(edge)), ("none" if mode == "full" else mode, range(edge, depth))
    return [(kind, slots) for kind, slots in parts if slots]
