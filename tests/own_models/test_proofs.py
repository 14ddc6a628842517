"""The proof that an axis may be split, on random programs and on JAX's everyday functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxtrain.tracing.splits import Proof, exchange

WHOLE, RANKS = (2, 6, 4), 3
# Each takes NumPy or JAX's, an array, and two of its axes.
STEPS = [
    lambda xp, x, a, b: xp.swapaxes(x, a, b),
    lambda xp, x, a, b: xp.swapaxes(xp.tanh(xp.swapaxes(x, a, b)).cumsum(0), a, b),
    lambda xp, x, a, b: x.reshape(xp.swapaxes(x, a, b).shape),
    lambda xp, x, a, b: x.reshape(-1, x.shape[-1]).cumsum(1).reshape(x.shape),
    lambda xp, x, a, b: x.reshape(len(x), -1)[:, ::-1].reshape(x.shape),
    lambda xp, x, a, b: x.reshape(-1, 2).cumsum(1).reshape(x.shape),
    lambda xp, x, a, b: x.reshape(2, -1).cumsum(0).reshape(x.shape),
    lambda xp, x, a, b: x * x.max(a, keepdims=True),
    lambda xp, x, a, b: x - x.mean(a, keepdims=True),
    lambda xp, x, a, b: x / x.shape[a],
    lambda xp, x, a, b: xp.roll(x, 1, a),
    lambda xp, x, a, b: xp.sort(x, a),
    lambda xp, x, a, b: xp.take_along_axis(x, xp.argsort(-x, a), a),
    lambda xp, x, a, b: xp.split(xp.concatenate([x, x * x], a).cumsum(b), 2, a)[1],
    lambda xp, x, a, b: xp.concatenate(xp.split(x, 2, a)[::-1], a),
    lambda xp, x, a, b: xp.concatenate([x, -x], a) * xp.repeat(x, 2, a),
    lambda xp, x, a, b: xp.tile(x, [1 + (axis == a) for axis in range(3)]),
    lambda xp, x, a, b: xp.repeat(x, 2, a),
    lambda xp, x, a, b: x[(slice(None),) * a + (slice(None, None, 2),)],
    lambda xp, x, a, b: x[(slice(None),) * a + (slice(x.shape[a] // 2),)],
    lambda xp, x, a, b: x + xp.moveaxis(xp.arange(x.shape[a])[:, None, None], 0, a),
    lambda xp, x, a, b: xp.moveaxis(xp.moveaxis(x, a, 0)[xp.arange(x.shape[a])], 0, a),
    lambda xp, x, a, b: xp.einsum("abc,abd,abe->abe", x, x, xp.sin(x)),
    lambda xp, x, a, b: xp.einsum("abc,adc,ade->abe", x, x, xp.sin(x)),
]


def fault_of(function, shape, other_size):
    """Along the second axis."""
    shapes = shape, (shape[0], other_size, *shape[2:])
    traces = (
        jax.make_jaxpr(lambda x: exchange("out", function(x)))(jax.ShapeDtypeStruct(it, "float32")) for it in shapes
    )
    return Proof({"out": 1}).first_fault(*traces)


def test_a_program_that_is_proved_gives_the_same_in_pieces():
    random, proved = np.random.default_rng(0), 0
    for _ in range(250):
        steps = [
            (STEPS[random.integers(len(STEPS))], *map(int, random.integers(3, size=2)))
            for _ in range(random.integers(1, 4))
        ]

        def run(xp, x, steps=steps):
            return functools.reduce(lambda x, step: step[0](xp, x, *step[1:]), steps, x)

        try:
            fault = fault_of(functools.partial(run, jnp), WHOLE, 2 * WHOLE[1] // RANKS)
        except (TypeError, ValueError):
            continue
        if not fault:
            x, proved = random.standard_normal(WHOLE), proved + 1
            pieces = [run(np, piece) for piece in np.split(x, RANKS, 1)]
            np.testing.assert_allclose(np.concatenate(pieces, 1), run(np, x), atol=1e-9, err_msg=str(steps))
    assert 50 < proved < 200


EVERYDAY = {
    "activations": lambda x: sum(
        it(x) for it in (jax.nn.elu, jax.nn.softplus, jax.nn.mish, jax.nn.log_softmax, jax.nn.hard_swish)
    ),
    "special": lambda x: jax.scipy.special.erfc(x) + jnp.sinc(x) + jnp.nan_to_num(x) + jnp.hypot(x, 1) + x % 2,
    "norm": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True) * x.std(-1, keepdims=True, where=x > 0),
    "glu": lambda x: jnp.repeat(jax.nn.glu(x), 2, -1),
    "complex": lambda x: (lax.complex(x, x) * jnp.exp(1j * x)).imag + jnp.fft.irfft(jnp.fft.rfft(x)),
    "median": lambda x: x - jnp.median(x, -1, keepdims=True),
    "table": lambda x: jnp.take(jnp.eye(4), x.argmax(-1), axis=0) + jnp.eye(4)[x.argmin(-1)],
    "search": lambda x: jnp.interp(x, jnp.arange(5.0), jnp.arange(5.0) ** 2) + jnp.digitize(x, jnp.arange(3.0)),
    "put": lambda x: jnp.put_along_axis(x, lax.top_k(x, 2)[1], 0.0, -1, inplace=False),
    "update": lambda x: (
        lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, 1, 2, 2), 0, 2).at[..., 1].add(1)
    ),
    "outer": lambda x: jnp.tril(x[..., None] * x[..., None, :]).sum(-1) + jnp.tensordot(x, jnp.ones((4, 4)), 1),
    "diagonal": lambda x: jnp.diagonal(x[..., None] * x[..., None, :], axis1=-1, axis2=-2),
    "pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 2), (1, 1, 1), "SAME") + jnp.diff(x, prepend=0.0),
    "vectorize": jnp.vectorize(lambda it: jnp.convolve(it, jnp.ones(3), "same"), signature="(n)->(n)"),
    "bits": lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) >> 1 << 1, jnp.float32),
    "rounding": lambda x: x + lax.stop_gradient(x.astype(jnp.float8_e4m3fn).astype(x.dtype) - x),
    "gradient": lambda x: jax.grad(lambda x: (jax.nn.gelu(x) ** 2).sum())(x),
    "print": lambda x: (jax.debug.print("{}", x.sum()), x)[1],
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, x: x / x.sum(-1, keepdims=True), x),
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_what_works_within_one_token_is_proved(name):
    assert fault_of(EVERYDAY[name], (2, 8, 4), 3) is None


def test_what_it_cannot_read_counts_as_mixing():
    assert fault_of(lambda x: jax.pure_callback(np.tanh, x, x), WHOLE, 5)

    @jax.custom_gradient
    def centres_its_gradient(x):
        return x, lambda dy: dy - dy.mean(1, keepdims=True)

    assert fault_of(centres_its_gradient, WHOLE, 5).cause == "gradient"
