"""The chunked recurrences against ones that take a token at a time, in fp64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels.linear_recurrences import delta_rule, state_space, without_strengths
from jaxtrain.kernels.pallas_recurrence import PallasRecurrence
from jaxtrain.kernels.short_convolution import short_convolution
from jaxtrain.kernels.stretches import Summarised

FORMS = ["delta rule", "delta rule by channel", "state space"]
FUSED = ["fused delta rule", "fused state space"]


def operands(form, length, decays="mixed", seed=0):
    """Two rows, two key heads and four value heads. The second row's keys all point much the same way."""
    rng = np.random.default_rng(seed)
    q, k = rng.normal(size=(2, 2, length, 2, 6))
    k[1] = 0.05 * k[1] + k[1, :1]
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    shape = (2, length, 4, 6) if "channel" in form else (2, length, 4)
    slow, fast = 10 ** rng.uniform(-7, -3, shape), 10 ** rng.uniform(1, 3, shape)
    log_decay = -{"near 1": slow, "near 0": fast, "mixed": np.where(rng.random(shape) < 0.1, fast, 30 * slow)}[decays]
    starts = rng.random((2, length)) < 4 / length
    starts[0, length // 2 : length // 2 + 2] = starts[:, 0] = True
    strength = [rng.uniform(0.5, 1, (2, length, 4))] * ("delta" in form)
    return starts, q, k, log_decay, *strength, rng.normal(size=(2, length, 4, 5))


def token_by_token(starts, q, k, log_decay, *rest):
    def one(state, token):
        start, q, k, decay, *strength, v = token
        state = jnp.where(start[:, None, None, None], 0, state) * decay.reshape(2, 4, -1, 1)
        if strength:
            v = strength[0][..., None] * (v - (k[..., None] * state).sum(2))
        state += k[..., None] * v[..., None, :]
        return state, (q[..., None] * state).sum(2)

    tokens = starts, q.repeat(2, 2), k.repeat(2, 2), jnp.exp(log_decay), *rest
    return jax.lax.scan(one, jnp.zeros((2, 4, 6, 5)), [it.swapaxes(0, 1) for it in tokens])[1].swapaxes(0, 1)


def step_of(form):
    if "fused" in form:
        kernel = PallasRecurrence(interpret=True)
        return Summarised(kernel if "delta" in form else without_strengths(kernel))
    return delta_rule if "delta" in form else state_space


def in_chunks(form):
    return lambda *given: step_of(form)(None, *given)[1]


def both_passes(function):
    def run(starts, *arrays):
        out, pull_back = jax.vjp(lambda *given: function(starts, *given), *arrays)
        return out, *pull_back(jnp.cos(jnp.arange(out.size) % 101).reshape(out.shape).astype(out.dtype))

    return jax.jit(run)


def gap(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_long_row_matches_with_decays_near_0_and_near_1(form):
    chunked, plain = both_passes(in_chunks(form)), both_passes(token_by_token)
    for decays in "near 0", "near 1", "mixed":
        given = operands(form, 8192, decays)
        with jax.enable_x64():
            expected, exact = (jax.device_get(run(*given)) for run in (plain, chunked))
        assert max(map(gap, exact, expected)) < 1e-9, decays
        if decays != "near 0":  # Then the decays' gradient is all but zero.
            assert max(map(gap, chunked(*given), expected)) < 2e-5, decays


@pytest.mark.parametrize("form", FORMS)
def test_bf16_stays_finite_and_near(form):
    chunked = both_passes(in_chunks(form))
    for decays in "near 0", "near 1", "mixed":
        starts, *arrays = operands(form, 8192, decays)
        out, *gradients = chunked(starts, *(jnp.asarray(it, jnp.bfloat16) for it in arrays))
        assert out.dtype == jnp.bfloat16 and all(jnp.isfinite(it).all() for it in gradients)
        assert gap(out, np.asarray(jax.jit(token_by_token)(starts, *arrays))) < 2e-2


@pytest.mark.parametrize("form", FUSED)
def test_the_fused_kernel_matches_from_a_state_and_through_its_summary(form):
    starts, *arrays = operands(form, 200)
    starts[1] = False
    arrays[-1] = np.tile(arrays[-1], 14)  # Two blocks of a state's rows.
    state = np.random.default_rng(1).normal(size=(2, 4, 70, 6))

    def everything(step):
        def run(starts, state, *arrays):
            tokens = step.stretch(starts, *arrays)
            return jnp.concatenate([it.ravel() for it in (*tokens.run(state), tokens.summary())])

        return both_passes(run)(starts, state, *arrays)

    found, expected = (jax.device_get(everything(step_of(it))) for it in (form, form.removeprefix("fused ")))
    assert max(map(gap, found, expected)) < 2e-5


def plain_convolution(starts, x, taps):
    out = np.zeros_like(x)
    for row, token in np.ndindex(starts.shape):
        seen = x[row, np.flatnonzero(starts[row, : token + 1])[-1] : token + 1][-taps.shape[1] :]
        out[row, token] = (seen * taps.T[-len(seen) :]).sum(0)
    return out


@pytest.mark.parametrize("piece", [1, 2, 70])
@pytest.mark.parametrize("form", [*FORMS, "convolution"])
def test_a_stretch_goes_on_from_a_state_and_its_summary_gives_the_same_state(form, piece):
    starts, *arrays = operands(form, 6 * piece)
    if form == "convolution":
        arrays, weights = [arrays[-1][..., 0]], [np.random.default_rng(1).normal(size=(4, 4))]
        step, expected = short_convolution, plain_convolution(starts, *arrays, *weights)
    else:
        step, weights, expected = step_of(form), [], token_by_token(starts, *arrays)

    def one_piece(state, given):
        tokens = step.stretch(*given, *map(jnp.asarray, weights))
        after, out = tokens.run(state)
        return after, (out, after, jax.vmap(jax.vmap(tokens.advance))(state, tokens.summary()))

    pieces = [jnp.asarray(np.stack(np.split(it, 6, 1))) for it in (starts, *arrays)]
    first = jax.eval_shape(step, None, *(it[0] for it in pieces), *weights)[0]
    _, (out, states, by_summaries) = jax.lax.scan(one_piece, jnp.full(first.shape, 7.0), pieces)
    assert gap(np.concatenate(out, 1), np.asarray(expected)) < 1e-5
    assert gap(by_summaries, np.asarray(states)) < 1e-5


@pytest.mark.parametrize("form", FORMS)
def test_backward_holds_no_state_for_each_token(form):
    shapes = (
        [(1, 1024, 1, 128)] * 2 + [(1, 1024, 1, 128)[: 3 + ("channel" in form)]] + [(1, 1024, 1)] * ("delta" in form)
    )
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (*shapes, (1, 1024, 1, 128))]
    held = jax.eval_shape(
        lambda *given: jax.vjp(lambda *a: in_chunks(form)(np.ones((1, 1024), bool), *a), *given)[1], *arrays
    )
    assert sum(it.size for it in jax.tree.leaves(held)) < 1024 * 128**2 / 3
