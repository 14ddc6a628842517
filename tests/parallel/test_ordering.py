"""On a CPU, a collective that does not depend on the communicating loop before it may overtake that loop's own."""

import jax
import pytest

from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.step import program
from tests.layouts import compiled, small_config


def races(program):
    """The pairs of a communicating loop and something that communicates after it without waiting for it."""
    schedule = GpuProgram(program.as_text(), {})

    def loop_communicates(op):
        return any(next(schedule.collectives(name), None) for name in op.called("body|to_apply|branch_computations"))

    found = []
    direct = {op.name for op, _, _ in schedule.collectives()}
    assert direct
    for body in schedule.computations.values():
        loops, waits_for = [], {}
        for op in body:
            waits_for[op.name] = set(op.operands).union(*(waits_for[name] for name in op.operands))
            if op.name in direct or loop_communicates(op):
                found += [(loop, op.name) for loop in loops if loop not in waits_for[op.name]]
                loops += [op.name] * (op.name not in direct)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=2", "parallel.zero=1 optimizer.name=muon model.layers=3"),
        ("tp=2,pp=2,ep=2", "parallel.zero=3 parallel.schedule=zero_bubble model.experts=4 model.layers=5"),
        ("dp=2,cp=4,pp=2", "parallel.zero=2 parallel.schedule=dualpipe_v model.layers=4"),
    ],
)
def test_no_collective_can_overtake_a_loop(mesh, settings):
    assert races(compiled(small_config(mesh, settings))) == []


@pytest.mark.slow
def test_without_the_baton_some_can(monkeypatch):
    monkeypatch.setattr(program, "in_order", lambda function: function)
    assert races(program.StepProgram(small_config("dp=2", "parallel.zero=1"), jax.devices()[:2]).compile_step())
