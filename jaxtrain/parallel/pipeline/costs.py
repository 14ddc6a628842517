"""What a pipeline holds and sends on one stage, and how long its schedule is."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain import schedules
from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.parallel.costing.distinct import looked_up
from jaxtrain.parallel.costing.layouts import Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.pipeline.stages import Chunk, LayerSlots, bands_of, deal_layers, recomputed_slots, slots_of
from jaxtrain.schedules.generators import SCHEDULES, breadth_first, depth_first, down_and_up

# The simulator takes about ten milliseconds for a table of this many passes.
MOST_SIMULATED_PASSES = 1024
TYPICAL_COSTS = schedules.Durations(forward=1.0, backward=1.3, weight=0.7)


class Outline(NamedTuple):
    """A schedule's table in a few numbers. A turn is one pass of one micro-batch over one chunk."""

    forward_turns: Values
    """On the critical path. In an aligned table, every stage runs all of them."""
    backward_turns: Values
    weight_turns: Values
    ticks: Values
    activation_slots: Values
    """The most turns whose activations a stage holds at once."""
    deferred_slots: Values
    """The same for what backward leaves to the weight pass."""


class StreamBytes(NamedTuple):
    """What one layer passes to the next, on one device and for one micro-batch."""

    whole: Values
    read_by_head: Values


class GroupSlots(NamedTuple):
    """How a stage holds and runs one group's layers."""

    depth: Values
    """The layer slots of one chunk."""
    per_stage: Values
    masked_layers: Values
    """How many layers every turn of an aligned table runs: in each round, as many as the fullest chunk has."""
    cold_starts: Values
    """ZeRO-3's all-gathers that are no prefetch, for each layer run. If some chunks lack the group, a turn has one."""
    recomputed: Values
    """The share of the slots that is recomputed in full."""


def group_slots(layouts: Layouts, group: Group) -> GroupSlots:
    def find(*dealing: int) -> tuple[float, ...]:
        by_group = _layer_slots(layouts.blueprint, *dealing)
        slots, entered = by_group[group.name], np.any([by_group[name].per_round for name in band], (0, 3))
        cold_turns = (not slots.in_every_chunk) * entered.sum()
        return slots.depth, slots.slots_per_stage, slots.per_round.max((0, 1)).sum(), cold_turns, slots.share_of_band

    choices, layers = layouts.choices, layouts.model.depth
    band = next(names for names in bands_of(layouts.blueprint.layers_by_group) if group.name in names)
    plainly_dealt = np.all(choices.pp * choices.chunks <= layers) and not np.any(layouts.head_layers)
    if len(layouts.blueprint.groups) == 1 and plainly_dealt:  # This keeps a search fast.
        depth = masked = np.ceil(layers / (choices.pp * choices.chunks))
        per_stage, cold, share_of_band = depth * choices.chunks, 0, 1
    else:
        depth, per_stage, masked, cold, share_of_band = looked_up(find, *_dealing(layouts))
        cold = np.where(layouts.aligned, (cold > 0) / masked, cold / len(group.layers))
    some = recomputed_slots(choices.recompute_layers, choices.chunks, share_of_band, depth) / depth
    recomputed = np.where(choices.recompute_layers > 0, some, layouts.recomputes("full"))
    return GroupSlots(depth, per_stage, masked, cold, recomputed)


def _dealing(layouts: Layouts) -> tuple[Values, ...]:
    choices = layouts.choices
    return choices.schedule, choices.pp, choices.chunks, layouts.head_layers


@functools.lru_cache(maxsize=1024)
def _layer_slots(blueprint: Blueprint, schedule: int, *sizes: int) -> dict[str, LayerSlots]:
    return slots_of(blueprint.layers_by_group, deal_layers(blueprint.model.depth, schedules.NAMES[schedule], *sizes))


def chunk_loads(layer_loads: np.ndarray, dealt: Mapping[Chunk, range]) -> np.ndarray:
    """[stage, chunk]: the work of its layers, given that of each layer."""
    loads = np.zeros(1 + np.max(list(dealt), 0))
    for chunk, layers in dealt.items():
        loads[chunk] = layer_loads[layers.start : layers.stop].sum()
    return loads


def busiest_loads(layouts: Layouts, layer_loads: np.ndarray) -> Sequence[Values]:
    """The work of the busiest chunk, that of the busiest stage, and that of the model's last chunk."""

    def find(schedule: int, *sizes: int) -> tuple[float, float, float]:
        dealt = deal_layers(len(layer_loads), schedules.NAMES[schedule], *sizes)
        loads = chunk_loads(layer_loads, dealt).round(9)
        return loads.max(), loads.sum(1).max(), loads[list(dealt)[-1]]

    choices, layers = layouts.choices, len(layer_loads)
    if (layer_loads == 1).all() and not np.any(layouts.head_layers):
        chunk = layers / (choices.pp * choices.chunks)
        return np.ceil(chunk), np.ceil(layers / choices.pp), np.floor(chunk)
    return list(looked_up(find, *_dealing(layouts)))


def waiting_bytes(layouts: Layouts, outline: Outline, saved: Values, deferred: Values = 0) -> Values:
    """The buffers for the micro-batches in flight, given what one turn leaves for backward and for the weight pass."""
    spare = layouts.aligned  # Masked work writes into a slot of its own.
    return (outline.activation_slots + spare) * saved + (outline.deferred_slots + spare) * deferred


def inbox_bytes(layouts: Layouts, outline: Outline, stream: StreamBytes) -> Values:
    """Where all forwards run first, every micro-batch's gradient waits. With several chunks, so does its input."""
    choices = layouts.choices
    all_at_once = (choices.pp > 1) & (outline.activation_slots >= choices.micro_batches * choices.chunks)
    return all_at_once * choices.micro_batches * np.minimum(choices.chunks, 2) * stream.whole


def sends(layouts: Layouts, stream: StreamBytes) -> Transfer:
    """Each tick sends activations one way and gradients the other. A V-shaped schedule sends each of them both ways."""
    choices = layouts.choices
    count = (layouts.runs_of("forward") + 1) * (1 + (layouts.schedule_has("v_shaped") & (choices.pp > 2)))
    # A GPU runs one collective at a time, so a send overlaps only with layers that have no collectives.
    hides = (choices.tp * choices.cp * choices.ep == 1) & ((choices.zero < 2) | (choices.dp == 1))
    return Transfer("pp", "tick", "send", stream.whole, count, choices.pp, layouts.gpus / choices.pp, overlaps=hides)


def head_transfers(layouts: Layouts, stream: StreamBytes) -> Iterator[Transfer]:
    """Where all stages compute the head, they share the last layer's output and sum its gradient."""
    stages = layouts.stages_sharing(layouts.blueprint.head), layouts.gpus / layouts.choices.pp
    yield Transfer("pp", "micro_batch", "all_reduce", stream.read_by_head, layouts.runs_of("forward"), *stages)
    yield Transfer("pp", "micro_batch", "all_reduce", stream.whole, 1, *stages)


def outlines(layouts: Layouts) -> Outline:
    """In closed form, for a search."""
    choices = layouts.choices
    columns = np.zeros((len(Outline._fields), len(choices.pp)))
    schedule = np.where(choices.pp > 1, choices.schedule, schedules.NAMES.index("1f1b"))
    sizes = np.array([choices.pp, choices.micro_batches, choices.chunks], int)
    for index, name in enumerate(schedules.NAMES):
        if (rows := schedule == index).any():
            stages, count, chunks = sizes[:, rows]
            columns[:, rows] = extrapolated(
                name, stages, count, chunks, layouts.aligned[rows], layouts.splits_backward[rows]
            )
    return Outline(*columns)


@functools.lru_cache(maxsize=4096)
def simulated(name: str, stages: int, micro_batches: int, chunks: int, aligned: bool, defers: bool = True) -> Outline:
    run = schedules.simulate(schedules.build(name, stages, micro_batches, chunks, aligned, defers), TYPICAL_COSTS)
    return Outline(*run.critical, len(run.table.ticks), run.slots.activations.depth, run.slots.deferred.depth)


def outline(name: str, stages: int, micro_batches: int, chunks: int, aligned: bool, defers: bool = True) -> Outline:
    if stages * micro_batches * chunks <= MOST_SIMULATED_PASSES:
        return simulated(name, stages, micro_batches, chunks, aligned, defers)
    return extrapolated(name if stages > 1 else "1f1b", stages, micro_batches, chunks, aligned, defers)


def extrapolated(
    name: str, stages: Values, count: Values, chunks: Values, aligned: Values, defers: Values = True
) -> Outline:
    """The simulator's results in closed form. They are exact with enough micro-batches to fill the pipeline."""
    schedule, passes = SCHEDULES[name], count * chunks
    turns = (chunks - 1) * np.maximum(count, stages) + count + stages - 1
    # `filled` weight passes run in the bubble. `deferred` is the most that wait: in an aligned table, and in others.
    filled, deferred = np.clip(count - stages, 0, stages - 1), (stages, 2 * stages - 1)
    if schedule.generate is breadth_first:
        ticks, held = 2 * turns, passes
    elif schedule.generate is depth_first:
        lap = np.maximum(np.ceil(count / np.maximum(count // stages, 1)), stages)
        round_trip = (chunks - 1) * lap + stages
        ticks, held = turns + round_trip, np.minimum(round_trip + stages - 1, passes)
    elif schedule.generate is down_and_up:
        turns, ticks, held = passes + 2 * stages - 2, passes + 4 * stages - 2, np.minimum(2 * stages, passes)
        filled, deferred = 2 * filled, ((stages + 1) // 2, 3 * stages - 3)
    else:
        return Outline(*np.vectorize(functools.partial(simulated, name))(stages, count, chunks, aligned, defers))
    whole, filled = Outline(turns, turns, turns, ticks, held, 0 * held), np.where(aligned, 0, filled)
    split = turns, turns, passes - filled, ticks + filled, held, np.minimum(np.where(aligned, *deferred), passes)
    return Outline(*np.where(schedule.splits_backward & defers, split, whole))
