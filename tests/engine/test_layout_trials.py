"""`--mesh auto` on several layouts. tests/launch/test_processes.py adds real processes and a kill."""

import json

import jax
import numpy as np
import optax
import pytest

from jaxtrain import planner
from jaxtrain.checkpoints.snapshot import is_random_key
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.engine.running import layout_trials
from jaxtrain.engine.running.layout_trials import LayoutTrials, chosen_to_differ, name_of
from jaxtrain.engine.running.parking import ParkedState
from jaxtrain.errors import InputError
from jaxtrain.step.program import StepProgram
from tests.layouts import small_config
from tests.training import SMALL, column


@pytest.fixture(scope="module")
def rows():
    return planner.plan(load_config("model.preset=llama3-8b"), 16, top=8).rows


def played(trials, outcomes, steps_left=10**9):
    """Gives each layout that is tried the next outcome: a step's seconds, or None for no memory. Set-up takes 60 s."""
    for seconds in outcomes:
        if not trials.is_on_trial(row := trials.next(steps_left)):
            break
        trials.add_time(row, seconds, 60) if seconds else trials.add_error(row, "RESOURCE_EXHAUSTED", 60)
    return trials


def test_the_best_of_each_kind_come_before_the_second_of_any(rows):
    def kind(row):
        return tuple(size > 1 for size in row.config.mesh.sizes.values())

    ordered, kinds = chosen_to_differ(rows), list(dict.fromkeys(map(kind, rows)))
    assert len(kinds) > 1 and [kind(row) for row in ordered[: len(kinds)]] == kinds
    assert ordered[0] is rows[0] and sorted(map(name_of, ordered)) == sorted(map(name_of, rows))


@pytest.mark.parametrize(("steps", "count"), [(100, 1), (600, 1), (1100, 2), (1700, 3), (10**6, 8)])
def test_by_default_trials_cost_under_one_percent_of_the_run(rows, steps, count):
    """A step takes 10 s, so another layout costs its 60 s of set-up, and may lose 40 s in its steps."""
    assert len(played(LayoutTrials(rows, None, steps, print), [10] * 8).finished) == count


def test_it_goes_on_with_the_fastest_and_passes_over_what_does_not_fit(rows):
    trials = played(LayoutTrials(rows, 3, 100, print), [10, None, 7, 1])
    assert len(trials.finished) == 3 and trials.next(50) is chosen_to_differ(rows)[2]
    assert len(played(LayoutTrials(rows, 1, 100, print), [None, None, 7, 1]).finished) == 3
    with pytest.raises(MemoryError, match="none of the planner's 8 best"):
        played(LayoutTrials(rows, 1, 100, print), [None] * 9)


def test_a_resume_remembers_on_the_same_devices_only(rows):
    def resumed(text, occasion):
        trials = LayoutTrials(rows, 2, 100, print)
        trials.recall(text, occasion)
        return trials

    record = played(resumed("", "here"), [10, 7]).encode().decode()
    again = resumed(record, "here")
    assert again.next(50) is chosen_to_differ(rows)[1] and not again.is_on_trial(again.next(50))
    assert not resumed(record, "elsewhere").finished and not resumed(record[:-9], "here").finished


def test_a_layout_that_ends_the_run_twice_is_passed_over(rows):
    record, chosen = "", []
    for _ in range(3):
        trials = LayoutTrials(rows, 1, 100, print)
        trials.recall(record, "here")
        chosen.append(trials.next(100))
        trials.begin(chosen[-1])
        record = trials.encode().decode()
    assert chosen == [rows[0], rows[0], chosen_to_differ(rows)[1]]


@pytest.mark.parametrize(
    ("settings", "mesh", "advice"),
    [
        (["train.deterministic=true"], "auto", "try_layouts=1 would work"),
        (["train.precision=fp8"], "auto", "try_layouts=1 would work"),
        ([], "dp=2", "try_layouts=null would work"),
    ],
)
def test_trials_that_would_change_the_result_or_have_no_effect_are_refused(settings, mesh, advice, tmp_path):
    with pytest.raises(InputError, match=advice):
        train(load_config(*SMALL, *settings, "cluster.try_layouts=2", mesh=mesh), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "settings", "optimizer"),
    [
        (
            "dp=2,pp=2,ep=2",
            "tp=2,cp=2,dp=2",
            "model.experts=4 model.layers=3 parallel.zero=3 train.spike_guard=6",
            None,
        ),
        ("dp=3,tp=2", "pp=2,dp=3", "lora.rank=2 train.global_batch=12", lambda lr: optax.adafactor(lr, 1)),
    ],
)
def test_a_state_moves_to_another_layout_and_back_bit_for_bit(before, after, settings, optimizer):
    first, second = (StepProgram(small_config(mesh, settings), optimizer=optimizer) for mesh in (before, after))

    def portable(program, state):
        def one(path, leaf):
            name = program.weight_name(path)
            leaf = program.placement.to_portable(name, leaf) if name else leaf
            return np.array(jax.random.key_data(leaf) if is_random_key(leaf) else leaf)

        return jax.tree.leaves(jax.tree.map_with_path(one, state))

    state = first.init_state()
    state = state._replace(optimizer=jax.tree.map(lambda leaf: leaf + 3, state.optimizer))
    expected, handles = portable(first, state), jax.tree.leaves(state)
    moved = ParkedState(first, state).placed_for(second)
    assert all(leaf.is_deleted() for leaf in handles)
    for leaf, struct in zip(jax.tree.leaves(moved), jax.tree.leaves(second.abstract_state()), strict=True):
        assert leaf.sharding.is_equivalent_to(struct.sharding, leaf.ndim)
    np.testing.assert_equal(portable(second, moved), expected)
    np.testing.assert_equal(portable(first, ParkedState(second, moved).placed_for(first)), expected)


@pytest.mark.slow
def test_a_first_step_that_runs_out_of_memory_is_taken_again_on_the_next_layout(tmp_path, monkeypatch):
    settings, meshes, step = [*SMALL, "data.train=synthetic", "train.steps=9"], [], StepProgram.step
    alone = column(train(load_config(*settings), tmp_path / "alone", quiet=True).out, "loss")

    def failing_on_the_second(program, state, batch, lr):
        meshes.append(str(program.config.mesh))
        result = step(program, state, batch, lr)
        if len(meshes) == layout_trials.STEPS + 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: after the state was given away")
        return result

    monkeypatch.setattr(StepProgram, "step", failing_on_the_second)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    result = train(load_config(*settings, "cluster.try_layouts=3", mesh="auto"), tmp_path / "auto", quiet=True)
    assert ["error" in each for each in result.layouts_tried] == [False, True, False] and len(meshes) == 10
    assert json.loads((result.out / "summary.json").read_text())["layouts_tried"] == result.layouts_tried
    assert column(result.out, "loss") == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["train.deterministic=true", "train.precision=fp8"])
@pytest.mark.sampled(every=2)
def test_a_run_whose_result_shows_its_layout_tries_one_however_cheap_more_are(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(layout_trials, "BUDGET", 1e9)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    config = load_config(*SMALL, "data.train=synthetic", "train.steps=9", setting, mesh="auto")
    assert len(train(config, tmp_path, quiet=True).layouts_tried) == 1
