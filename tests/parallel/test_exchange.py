"""The experts' exchange by itself, under routing that no router would produce, with NaN in every unwritten buffer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.analysis import counting
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.kernels.matmul import matmul
from jaxtrain.methods.expert_check import exchange_disagreement
from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor.ordering import in_order
from jaxtrain.parallel.expert import dispatch, exchange, sizes
from jaxtrain.parallel.expert.exchange import Exchange
from jaxtrain.parallel.expert.sizes import first_round
from tests.parallel.ragged_emulation import emulated, ragged_all_to_all_as_documented  # noqa: F401
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401

RANKS, EXPERTS, TOKENS, CHOICES, WIDTH = 4, 12, 24, 3, 5
SHAPE = RANKS * TOKENS, CHOICES


def mesh():
    return Mesh(jax.devices()[:RANKS], ("ep",))


def routings():
    random = np.random.default_rng(0)

    def drawn(weights):
        return np.argsort(random.gumbel(size=(SHAPE[0], EXPERTS)) + np.log(weights))[:, -CHOICES:]

    sender = np.arange(SHAPE[0])[:, None] // TOKENS
    even = drawn(np.ones(EXPERTS))
    return {
        "even": even,
        "skewed": drawn(2.0 ** np.arange(EXPERTS)),
        "all to one rank": np.broadcast_to([3, 4, 5], SHAPE),
        "the same expert thrice": np.full(SHAPE, 11),
        "one expert on each rank": np.broadcast_to([0, 3, 9], SHAPE),
        "each rank to the next": (3 * sender + 3 + np.arange(CHOICES)) % EXPERTS,
        "some padding": np.where(random.random(SHAPE) < 0.4, EXPERTS, even),
        "one sender": np.where(sender == 2, even, EXPERTS),
        "all padding": np.full(SHAPE, EXPERTS),
    }


def with_gradients(function, inputs, chosen, d_out):
    out, pull_back = jax.vjp(lambda inputs: function(inputs, chosen), inputs)
    return out, *pull_back(d_out)


def compute(weights, rows, gates, blocks):
    return gates * jnp.tanh(BlockLoop()(matmul, rows, [weights], blocks, 1)[0])


def plainly(inputs, chosen):
    matrices = jnp.pad(inputs.weights, ((0, 1), (0, 0), (0, 0)))[chosen]
    return jnp.einsum("tc,tcn->tn", inputs.gates_tc, jnp.tanh(jnp.einsum("tk,tckn->tcn", inputs.x_td, matrices)))


def on_every_rank(differentiate, experts):
    on_device = in_order(functools.partial(differentiate, functools.partial(dispatch.apply_experts, experts)))
    split = PartitionSpec("ep")
    return jax.jit(jax.shard_map(on_device, mesh=mesh(), in_specs=split, out_specs=split, check_vma=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "in_halves", "roomy"),
    [
        (Exchange(), False, False),
        (Exchange(), True, True),
        (Exchange(ragged=True), True, False),
        (Exchange(node_ranks=2), False, False),
        (Exchange(node_ranks=2), False, True),
    ],
)
def test_every_token_reaches_its_experts_whatever_the_routing(monkeypatch, method, in_halves, roomy):
    """With roomy buffers every token goes to every peer. Without, even routing overflows some blocks."""
    monkeypatch.setattr(sizes, "MOST_HEADROOM", 1.6 if roomy else 0.9)
    experts = dispatch.Experts(compute, EXPERTS // RANKS, BlockLoop().block_size, method, in_halves)
    run, random = on_every_rank(with_gradients, experts), np.random.default_rng(1)
    shapes = (EXPERTS, WIDTH, WIDTH), (SHAPE[0], WIDTH), SHAPE, (SHAPE[0], WIDTH)
    *inputs, d_out = (random.standard_normal(shape, np.float32) for shape in shapes)
    for name, chosen in routings().items():
        arguments = dispatch.Inputs(*inputs), chosen.astype(np.int32), d_out
        found, expected = run(*arguments), jax.jit(with_gradients, static_argnums=0)(plainly, *arguments)
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5, equal_nan=False, err_msg=name)


def test_frozen_experts_pass_on_the_tokens_gradient_in_later_rounds_too():
    def gradients(function, inputs, chosen):
        return jax.grad(lambda *rest: function(dispatch.Inputs(inputs.weights, *rest), chosen).sum(), (0, 1))(
            *inputs[1:]
        )

    experts = dispatch.Experts(compute, EXPERTS // RANKS, BlockLoop().block_size, Exchange())
    run, random = on_every_rank(gradients, experts), np.random.default_rng(1)
    shapes = (EXPERTS, WIDTH, WIDTH), (SHAPE[0], WIDTH), SHAPE
    inputs = dispatch.Inputs(*(random.standard_normal(shape, np.float32) for shape in shapes))
    chosen = routings()["all to one rank"].astype(np.int32)
    for ours, theirs in zip(run(inputs, chosen), gradients(plainly, inputs, chosen), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(("experts", "choices", "ranks"), [(8, 2, 8), (8, 2, 4), (128, 8, 8), (128, 8, 64)])
def test_loads_from_a_half_to_one_and_a_half_need_one_round(experts, choices, ranks):
    random, buffers = np.random.default_rng(0), first_round(4096, choices, experts, ranks)
    loads = [random.permutation(np.linspace(1.5, 0.5, experts)).reshape(ranks, -1).mean(1).max() for _ in range(100)]
    assert max(loads) * 4096 * choices <= buffers.rows


def test_the_trial_passes_the_ragged_exchange_and_fails_one_that_is_a_row_off(monkeypatch):
    def one_row_off(rows, buffer, starts, sizes, lands, arriving, **axis):
        return emulated(rows, buffer, starts + 1, sizes, lands, arriving, **axis)

    assert exchange_disagreement(Exchange(ragged=True), mesh()) is None
    monkeypatch.setattr(lax, "ragged_all_to_all", one_row_off)
    assert "is wrong in" in exchange_disagreement(Exchange(ragged=True), mesh())


def test_with_two_levels_a_token_crosses_the_network_once_a_node():
    def bytes_between_nodes(method):
        experts = dispatch.Experts(compute, 4, BlockLoop().block_size, method)
        inputs = dispatch.Inputs(np.ones((64, 512, 512), np.float32), np.ones((16 * 256, 512), np.float32), gates)
        apply = functools.partial(dispatch.apply_experts, experts)
        run = jax.shard_map(apply, mesh=many, in_specs=split, out_specs=split, check_vma=False)
        total = 0
        for eqn, trips in counting.equations(jax.make_jaxpr(run)(inputs, gates.astype(np.int32)).jaxpr):
            if eqn.primitive.name in collectives.KINDS:
                group = np.array((eqn.params["axis_index_groups"] or [range(16)])[0])
                total += trips * counting.buffer_bytes(eqn) * np.mean(group >= 8)
        return total

    many, split, gates = Mesh(jax.devices()[:16], ("ep",)), PartitionSpec("ep"), np.ones((16 * 256, 8), np.float32)
    there_and_back = 2 * 256 * 512 * 4
    assert bytes_between_nodes(Exchange(node_ranks=8)) == pytest.approx(there_and_back, rel=0.03)
    assert bytes_between_nodes(Exchange()) > 4 * there_and_back


@pytest.mark.parametrize(("ranks", "updates"), [(2, 256), (8, 256), (16, 512)])
def test_the_ragged_exchange_gives_the_gpu_hundreds_of_updates(monkeypatch, ranks, updates):
    seen = []
    monkeypatch.setattr(lax, "ragged_all_to_all", lambda rows, buffer, *lists, **_: seen.extend(lists) or buffer)
    hop, many = exchange.Hop(ranks, 1, 1, 1, ragged=True), Mesh(jax.devices()[:ranks], ("ep",))
    tokens = exchange.Routed(jnp.ones((1, 1)), jnp.ones((1, 1)), jnp.zeros((1, 1), int))
    send = functools.partial(exchange.there_and_back, hop, 1, lambda arrived: arrived.x_td, tokens)
    jax.eval_shape(jax.shard_map(send, mesh=many, in_specs=(), out_specs=PartitionSpec(), check_vma=False))
    assert [each.shape for each in seen] == [(updates,)] * 8
