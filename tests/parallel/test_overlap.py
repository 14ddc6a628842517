"""`parallel.tp_overlap`: the halves of a micro-batch, and the pairing of collectives with kernels."""

import random

import pytest

from jaxtrain.engine.verification import compare
from jaxtrain.methods.lineup import Lineup
from jaxtrain.parallel.expert.exchange import Exchange
from jaxtrain.parallel.overlap.pairing import Task, pair_up
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, assert_matches, awkward_batch, counts_of, random_weights, small_config
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401
from tests.reference_model import reference_answer

pytestmark = pytest.mark.usefixtures("every_collective_is_paired")
EXPERTS = "model.experts=8 model.top_k=3 model.balance_loss=0.1 model.shared_experts=1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("tp=4", "train.micro_batch=4"),
        ("tp=2,dp=2", "train.micro_batch=2 parallel.zero=3 parallel.tp_overlap=unsplit"),
        ("ep=2,tp=2", f"{EXPERTS} train.micro_batch=2 train.recompute=experts"),
    ],
)
def test_gradients_match(mesh, settings):
    assert_matches(small_config(mesh, f"parallel.tp_overlap=true {settings}"))


@pytest.mark.slow
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("mesh", "settings"), [("ep=4,tp=2", "train.micro_batch=1"), ("ep=8,pp=2", "parallel.zero=3")])
def test_gradients_match_with_two_levels_of_exchange(mesh, settings):
    config = small_config(mesh, f"{EXPERTS} parallel.tp_overlap=true {settings}")
    batch, weights = awkward_batch(config), random_weights(config)
    found = answer_of(StepProgram(config, lineup=Lineup(exchange=Exchange(node_ranks=2))), batch, weights)
    verification = compare(mesh, found, reference_answer(config.model, weights, batch))
    assert verification.ok, str(verification)


def test_halves_move_the_same_bytes_in_twice_the_calls():
    plain, halved = (counts_of(small_config("tp=4", f"parallel.tp_overlap={on}")) for on in (False, True))
    assert halved.flops == plain.flops
    for kind in "all_gather", "reduce_scatter":
        assert halved.bytes(kind, "tp") == plain.bytes(kind, "tp")
    more_calls = sum(it.count for it in halved.collectives) - sum(it.count for it in plain.collectives)
    assert more_calls == 2 * 10  # A layer has four collectives in forward and six in backward.


def chain(durations, first=0):
    """Collectives and kernels in turn, each of which needs all before it."""
    needs = (((1 << index) - 1) << first for index in range(len(durations)))
    pairs = enumerate(zip(durations, needs, strict=True))
    return [Task(index % 2 == 0, time, needed) for index, (time, needed) in pairs]


def test_two_halves_hide_all_but_the_first_collective_and_the_last():
    assert pair_up(tuple(chain([10] * 7))).exposed_nanoseconds == 40
    assert pair_up(tuple(chain([10] * 7) + chain([10] * 7, first=7))).exposed_nanoseconds == 20


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_runs_a_task_before_what_it_needs_or_twice(seed):
    rng, tasks = random.Random(seed), []
    for number in range(16):
        needs = 0
        for earlier in rng.sample(range(number), min(number, rng.randint(0, 2))):
            needs |= 1 << earlier | tasks[earlier].needs
        is_collective, time = rng.random() < 0.5, rng.randint(1, 100)
        tasks.append(Task(is_collective, time, needs))
    done, all_collectives = 0, sum(task.is_collective << number for number, task in enumerate(tasks))
    for collective, kernels in pair_up(tuple(tasks)).pairings:
        assert not tasks[collective].needs & all_collectives & ~done
        done |= tasks[collective].needs
        for number in *kernels, collective:
            assert not done >> number & 1 and not tasks[number].needs & ~done
            done |= 1 << number
    assert done & all_collectives == all_collectives
