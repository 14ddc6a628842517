"""The FLOPs of layers that work along the sequence, against counts by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxtrain import planner
from jaxtrain.analysis.counting import count
from jaxtrain.config import resolve
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.traced import layer_costs
from jaxtrain.step.program import StepProgram
from tests.own_models.layers import Kit, config_of, family

HIDDEN = 16
SQUARE = 2 * HIDDEN * HIDDEN


def in_chunks(size):
    def layer(m, x, ops):
        padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0))) if size == 7 else x
        chunks = padded.reshape(len(x), -1, size, HIDDEN).swapaxes(0, 1)
        out = lax.scan(lambda state, chunk: ((state + chunk) @ m.square[...],) * 2, chunks[0], chunks)[1]
        return out.swapaxes(0, 1).reshape(padded.shape)[:, : x.shape[1]]

    return layer


def by_token(m, x, ops):
    return lax.scan(lambda state, it: ((state + it) @ m.square[...],) * 2, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)


def quadratic(m, x, ops):
    return jnp.tril(x @ x.mT) @ x


def convolves(m, x, ops):
    return m.conv(x)


def over_one_row(m, x, ops):
    return (x[0].cumsum(0) @ m.square[...])[None]


def iterates(m, x, ops):
    return (
        x * lax.while_loop(lambda it: it[0] < 3, lambda it: (it[0] + 1, jnp.cos(it[1])), (0, lax.stop_gradient(x)))[1]
    )


def config_with(function, settings, mesh="dp=1"):
    family("costed", lambda sizes: Kit(sizes, function))
    return resolve(config_of("costed", mesh, f"train.micro_batch=1 {settings}"))


@pytest.mark.parametrize(
    ("function", "length", "forward"),
    [
        (in_chunks(64), 128, SQUARE),
        (in_chunks(48), 96, SQUARE),
        (in_chunks(7), 16, SQUARE * 21 / 16),
        (by_token, 1 << 20, SQUARE),
        (quadratic, 48, 2 * 2 * 48 * HIDDEN),
        (convolves, 16, 3 * SQUARE),
        (over_one_row, 16, SQUARE),
    ],
)
def test_a_tokens_flops(function, length, forward):
    blueprint = blueprint_of(config_with(function, f"data.seq_len={length}").model)
    costs = layer_costs.trace_costs(blueprint, blueprint.groups[0], length=length).by_recompute["none"]
    assert costs.forward.flops.per_token == forward
    padded_backward = 2 * forward if function is not convolves else pytest.approx(2 * forward, rel=0.1)
    assert costs.backward.flops.per_token + costs.weight.flops.per_token == padded_backward


def test_a_scan_is_read_once_whatever_its_length():
    traced = jax.make_jaxpr(lambda x: lax.scan(lambda s, _: (s @ s, None), x, length=10**9)[0])(jnp.ones((2, 2)))
    assert [trips for _, trips in layer_costs._with_trips(traced.eqns)] == [1, 10**9]


@pytest.mark.parametrize("function", [in_chunks(7), by_token, quadratic, convolves, iterates])
@pytest.mark.sampled(every=2)
def test_the_planner_and_explain_count_the_same(function):
    config = config_with(function, "data.seq_len=32", "dp=2")
    assert planner.predict(config).flops == pytest.approx(count(StepProgram(config).trace_step().jaxpr).flops)
