"""What each of a layer's collectives waits for, read from the traced step."""

import pytest

from jaxtrain.step.program import StepProgram
from jaxtrain.tracing.equations import needed_equations
from tests.layouts import bodies, small_config


def backward_layer(config):
    """The equations of the first loop body that reduces a layer's seven matrices."""
    traced = StepProgram(config).trace_step().jaxpr.jaxpr
    return next(eqns for eqns in bodies(traced) if len(collectives(eqns, "reduce_scatter", "dp")) == 7)


def routing_layer(config):
    traced = StepProgram(config).trace_step().jaxpr.jaxpr
    return next(eqns for eqns in bodies(traced) if any(eqn.primitive.name == "top_k" for eqn in eqns))


def collectives(eqns, kind, axis):
    return [eqn for eqn in eqns if eqn.primitive.name == kind and eqn.params["axis_name"] == (axis,)]


@pytest.mark.parametrize(("mesh", "before_each_block_ends"), [("dp=2", []), ("dp=2,tp=2", [3, 7])])
def test_zeros_transfers_form_a_queue_that_each_block_waits_for(mesh, before_each_block_ends):
    eqns = backward_layer(small_config(mesh, "parallel.zero=3 train.micro_batch=1 model.mlp=128"))

    def waits_for(eqn, kind):
        return len(collectives(needed_equations(eqns, eqn.invars), kind, "dp"))

    reductions = collectives(eqns, "reduce_scatter", "dp")
    assert [waits_for(eqn, "reduce_scatter") for eqn in reductions] == list(range(7))
    assert waits_for(reductions[-1], "all_gather") == 7
    ends = collectives(eqns, "reduce_scatter", "tp")
    assert [waits_for(eqn, "reduce_scatter") for eqn in ends] == before_each_block_ends
    # Each block has its share of the next layer's gathers.
    gathers = [0, *(waits_for(eqn, "all_gather") for eqn in ends)]
    assert gathers == sorted(set(gathers))


def test_no_gather_lies_between_two_that_xla_would_join():
    """With full recomputation, the MLP's input and its output's gradient are gathered with only matmuls between."""
    eqns = backward_layer(small_config("dp=2,tp=2", "parallel.zero=3 train.recompute=full model.mlp=128"))
    over_tp = collectives(eqns, "all_gather", "tp")
    waits = [len(collectives(needed_equations(eqns, eqn.invars), "all_gather", "dp")) for eqn in over_tp]
    assert len(waits) == 4 and waits[2] <= waits[1] < waits[3]


def test_the_routers_statistics_are_summed_before_the_experts_gathers_start():
    config = small_config("dp=2,tp=2", "parallel.zero=3 model.experts=4 model.balance_loss=0.1 train.recompute=none")
    eqns = routing_layer(config)
    last_gather = collectives(eqns, "all_gather", "dp")[-1]
    assert any(eqn.primitive.name == "psum" for eqn in needed_equations(eqns, last_gather.invars))


def test_the_gathers_before_the_experts_end_before_their_tokens_are_counted():
    config = small_config("dp=2,ep=2", "parallel.zero=3 train.micro_batch=1 model.experts=4 train.recompute=none")
    eqns = routing_layer(config)
    (choice,) = (eqn for eqn in eqns if eqn.primitive.name == "top_k")
    assert any(eqn.primitive.name == "all_gather" for eqn in needed_equations(eqns, choice.invars))
