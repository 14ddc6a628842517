import dataclasses
import operator

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxtrain import schedules
from jaxtrain.errors import InputError
from jaxtrain.schedules import Action, BrokenTable, TickWork, build, simulate

UNEQUAL = (1, 1.2, 0.8)
# At 4 stages: idle time, idle time when aligned, and activation slots at 16 micro-batches.
EXPECTED = {
    "afab": (9, 9, 16),
    "1f1b": (9, 9, 7),
    "interleaved": (4.5, 4.5, 11),
    "breadth_first": (4.5, 4.5, 32),
    "zero_bubble": (3, 6, 7),
    "dualpipe_v": (3, 6, 8),
}


@pytest.mark.parametrize("name", schedules.NAMES)
def test_idle_time_and_depth(name):
    run, aligned = simulate(build(name, 4, 16)), simulate(build(name, 4, 16, aligned=True))
    assert (run.idle, aligned.idle, run.slots.activations.depth) == EXPECTED[name]
    assert schedules.idle_fraction(run.table) == EXPECTED[name][0] / 48


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("name", schedules.NAMES)
def test_unequal_costs_do_not_make_idle_time_grow(name, aligned):
    few, many = (simulate(build(name, 4, count, aligned=aligned), UNEQUAL).idle for count in (16, 64))
    assert many == pytest.approx(few)
    assert many <= simulate(build("1f1b", 4, 64), UNEQUAL).idle == 9


@pytest.mark.parametrize("costs", [UNEQUAL, (1, 2.3, 0.7)])
@pytest.mark.parametrize("name", ["zero_bubble", "dualpipe_v"])
def test_a_split_backward_keeps_its_gain_when_backward_is_dear(name, costs):
    forward, backward, weight = costs
    run = simulate(build(name, 8, 32), costs)
    assert run.idle == pytest.approx(7 * (forward + backward - weight))
    assert sum(map(operator.mul, run.critical, costs)) / run.table.chunks == pytest.approx(run.duration)


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero_bubble", "dualpipe_v"])
def test_no_buffer_grows_with_the_micro_batches(name):
    def depths(count):
        return [buffer.depth for buffer in vars(schedules.assign_slots(build(name, 4, count))).values()]

    assert depths(16) == depths(64)


@pytest.mark.parametrize("name", schedules.NAMES)
def test_one_stage_is_plain_accumulation(name):
    table = build(name, 1, 2, 1)
    assert table.ticks == (
        (TickWork(forward=Action(0)),),
        (TickWork(Action(0), None, Action(1)),),
        (TickWork(Action(1)),),
    )
    assert (table.chunks, table.splits_backward, simulate(table).idle) == (1, False, 0)


def test_the_v_ends_where_it_starts():
    assert schedules.placement("dualpipe_v", 3, 2) == ((0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1))


@st.composite
def pipelines(draw):
    name = draw(st.sampled_from(schedules.NAMES))
    free = name in ("interleaved", "breadth_first", "zero_bubble")
    chunks = draw(st.integers(1, 4)) if free else schedules.default_chunks(name)
    stages = draw(st.integers(2, 9) | st.integers(2, 64))
    return name, stages, draw(st.integers(1, min(4 * stages, 1600 // stages // chunks))), chunks


def check_pipeline(name, stages, count, chunks):
    free, aligned = (simulate(build(name, stages, count, chunks, aligned)) for aligned in (False, True))
    assert free.idle <= aligned.idle <= 3 * (stages - 1)
    assert free.slots.activations.depth <= aligned.slots.activations.depth
    if name not in ("afab", "breadth_first"):
        assert free.slots.activations.depth < 2 * stages * chunks + 1
    if count >= stages * (1 + free.table.splits_backward):
        per_stage = {"zero_bubble": 1, "dualpipe_v": 2}.get(name, 3)
        assert free.idle == pytest.approx(per_stage * (stages - 1) / chunks)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(pipelines())
@example(("1f1b", 64, 130, 1))
@example(("interleaved", 64, 67, 2))
@example(("zero_bubble", 64, 130, 1))
@example(("dualpipe_v", 64, 65, 2))
def test_every_table_is_sound_up_to_64_stages(pipeline):
    check_pipeline(*pipeline)


@pytest.mark.parametrize("name", schedules.NAMES)
def test_every_small_table_is_sound(name):
    for stages in (2, 3, 4):
        for count in range(1, 12):
            check_pipeline(name, stages, count, schedules.default_chunks(name))


@pytest.mark.parametrize("name", schedules.NAMES)
def test_a_saved_activation_is_not_overwritten_before_its_backward(name):
    table = build(name, 3, 7)
    slots, held = schedules.assign_slots(table), {}
    for span in simulate(table).timeline:
        key = (span.stage, Action(span.micro_batch, span.chunk))
        place = (span.stage, slots.activations.slot[key])
        if span.kind == "forward":
            held[place] = key
        elif span.kind == "backward":
            assert held[place] == key


def merge(first, second):
    return tuple(TickWork(*(a or b for a, b in zip(x, y, strict=True))) for x, y in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ticks: ticks[:-1], "never run"),
        (lambda ticks: (*ticks, ticks[-1]), "twice"),
        (lambda ticks: ticks[::-1], "has arrived"),
        (lambda ticks: (merge(ticks[0], ticks[1]), *ticks[2:]), "has arrived"),
        (lambda ticks: (*ticks[:3], merge(ticks[3], ticks[4]), *ticks[5:]), "has arrived"),
        (lambda ticks: (*ticks, (TickWork(weight=Action(0)),) * 4), "no part"),
    ],
)
def test_the_simulator_refuses_a_broken_table(damage, message):
    table = build("1f1b", 4, 1)
    with pytest.raises(BrokenTable, match=message):
        simulate(dataclasses.replace(table, ticks=damage(table.ticks)))


def test_the_simulator_refuses_a_jump_across_the_ring():
    table = dataclasses.replace(build("1f1b", 4, 1), placement=((0, 0), (2, 0), (1, 0), (3, 0)))
    with pytest.raises(BrokenTable, match="not neighbours"):
        simulate(table)


def test_masked_work_counts_as_idle():
    table = build("zero_bubble", 4, 16)
    assert simulate(dataclasses.replace(table, aligned=True)).idle > simulate(table).idle


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zerobubble", 4, None), "Did you mean zero_bubble"),
        (("gpipe", 1, None), "Known: 1f1b"),
        (("1f1b", 4, 2), "chunks=1 would work.*interleaved"),
        (("dualpipe_v", 4, 3), "chunks=2 would work"),
        (("interleaved", 1, 2), "without a pipeline"),
    ],
)
def test_bad_settings_name_a_value_that_works(arguments, message):
    with pytest.raises(InputError, match=message):
        schedules.check(*arguments)


def test_a_small_drawing_numbers_the_micro_batches():
    assert schedules.draw(build("afab", 2, 2)).splitlines()[2:4] == [
        "stage 0 F0 F1 .  .  .  B0--- B1---",
        "stage 1 .  F0 F1 B0--- B1--- .  .",
    ]


def test_a_large_drawing_fits_the_terminal():
    lines = schedules.draw(build("zero_bubble", 20, 50), width=100).splitlines()
    assert len(lines) <= 20
    assert max(map(len, lines)) <= 100
    assert lines[-2].startswith("stage 19")
    assert " ~ " in lines[2]
