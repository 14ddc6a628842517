"""Small layers that keep or break the one rule, each with what it breaks. `# here` marks the line at fault.

Each is a function of a module that has weights of every kind, and is registered as the family of its own name.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxtrain.config import load_config
from jaxtrain.families import Family, register
from jaxtrain.model import MLP, Decoder, Embedding, Head, Layers, MixtureOfExperts, RMSNorm, weight

SMALL = {
    "model": {"layers": 2, "hidden": 16, "heads": 4, "kv_heads": 2, "mlp": 24, "vocab": 67, "init_std": 0.2},
    "data": {"seq_len": 16},
    "train": {"global_batch": 4},
}
ALONG_TOKENS = "cp packing decoding"
BREAKS, LINES = {}, {}


class Kit(nnx.Module):
    def __init__(self, sizes, function):
        model = sizes.model
        self.function, self.heads, self.head_dim, self.width = function, model.heads, model.head_dim, model.mlp
        self.up, self.down = weight(sizes, "hidden mlp"), weight(sizes, "mlp hidden")
        self.q, self.out = weight(sizes, "hidden heads"), weight(sizes, "heads hidden")
        self.kv, self.square = weight(sizes, "hidden kv_heads"), weight(sizes.where(wide=model.hidden), "hidden wide")
        self.taps, self.gain = weight(sizes.where(taps=3), "taps mlp"), weight(sizes, "mlp", "norm")
        self.closed_gate, self.norm = weight(sizes, "hidden"), RMSNorm(sizes, "heads")
        if "m.conv" in inspect.getsource(function):
            self.conv = nnx.Conv(model.hidden, model.hidden, (3,), padding="CAUSAL", rngs=sizes.rngs)
        if model.experts:
            self.mixture = MixtureOfExperts(sizes, Experts(sizes, function))

    def __call__(self, x, ops):
        return x + (self.mixture(x, ops) if is_for_experts(self.function) else self.function(self, x, ops))

    def through_mlp(self, x, ops, inner):
        return ops.project_out(inner(*ops.project_in(x, self.up)), self.down)

    def through_heads(self, x, ops, inner):
        q, kv = (it.reshape(*it.shape[:2], -1, self.head_dim) for it in ops.project_in(x, self.q, self.kv))
        out = inner(q, kv)
        return ops.project_out(out.reshape(*out.shape[:2], -1), self.out)


class Experts(MLP):
    def __init__(self, sizes, function):
        super().__init__(sizes, each="expert")
        self.function = function if is_for_experts(function) else MLP.__call__

    def __call__(self, rows, ops):
        return self.function(self, rows, ops)


def is_for_experts(function):
    return "rows" in inspect.signature(function).parameters


def family(name, make_layer, final_norm=RMSNorm):
    def build(sizes):
        layers = Layers(make_layer(sizes), sizes.model.layers)
        return Decoder(embed=Embedding(sizes), layers=layers, final_norm=final_norm(sizes), head=Head(sizes))

    return register(Family(name, build))


def breaks(what=""):
    def add(function):
        lines, first = inspect.getsourcelines(function)
        BREAKS[function.__name__] = set(what.split())
        LINES[function.__name__] = [first + at for at, line in enumerate(lines) if "# here" in line]
        family(function.__name__, lambda sizes: Kit(sizes, function))
        return function

    return add


def config_of(name, mesh="dp=1", settings=""):
    experts = ["model.experts=4"] * ("expert" in name)
    return load_config(SMALL, f"model.family={name}", *experts, *settings.split(), mesh=mesh)


def earlier(x, by=1):
    return jnp.pad(x, ((0, 0), (by, 0), (0, 0)))[:, :-by]


def scanned(step, state, *arrays):
    return lax.scan(step, state, [it.swapaxes(0, 1) for it in arrays])[1].swapaxes(0, 1)


# Tokens.


@breaks(f"tp {ALONG_TOKENS}")
def convolution(m, x, ops):
    return m.conv(x)  # here


@breaks(ALONG_TOKENS)
def depthwise_convolution(m, x, ops):
    (up,) = ops.project_in(x, m.up)
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": up.shape[-1]}
    mixed = lax.conv_general_dilated(up, m.taps[...][:, None], (1,), [(2, 0)], **options)  # here
    return ops.project_out(mixed, m.down)


@breaks(ALONG_TOKENS)
def scan_by_token(m, x, ops):
    (up,) = ops.project_in(x, m.up)
    _, states = lax.scan(lambda s, u: (0.5 * s * m.gain + u,) * 2, 0 * up.sum(1), up.swapaxes(0, 1))  # here
    return ops.project_out(states.swapaxes(0, 1), m.down)


@breaks("cp decoding")
def scan_that_restarts(m, x, ops):
    def step(state, token):
        state = jnp.where(token[1][:, None] == 0, 0, 0.5 * state) + token[0]
        return state, state

    return m.through_mlp(x, ops, lambda up: scanned(step, jnp.zeros((len(up), up.shape[2])), up, ops.positions))


@breaks("cp decoding")
def shift_within_documents(m, x, ops):
    return m.through_mlp(x, ops, lambda up: earlier(up) * (ops.positions >= 1)[..., None])


@breaks(ALONG_TOKENS)
def shift_with_too_short_a_mask(m, x, ops):
    return m.through_mlp(x, ops, lambda up: earlier(up, 2) * (ops.positions >= 1)[..., None])


@breaks(f"tp {ALONG_TOKENS}")
def shift_behind_a_gate_that_starts_closed(m, x, ops):
    return m.closed_gate * jnp.roll(x, 1, axis=1)  # here


@breaks(f"tp {ALONG_TOKENS}")
def shift_in_the_last_layer(m, x, ops):
    return jnp.where(ops.of_this_layer([False, True]), jnp.roll(x, 1, axis=1), x)  # here


@breaks(f"tp {ALONG_TOKENS}")
def cumulative_sum(m, x, ops):
    return 0.1 * jnp.cumsum(x, axis=1)  # here


@breaks(ALONG_TOKENS)
def associative_scan(m, x, ops):
    return m.through_mlp(x, ops, lambda up: 0.1 * lax.associative_scan(jnp.add, up, axis=1))  # here


@breaks(f"tp {ALONG_TOKENS}")
def mean_over_the_sequence(m, x, ops):
    return x * x.mean(1, keepdims=True)  # here


@breaks("packing decoding")
def sum_over_the_sequence(m, x, ops):
    return 0.1 * x * ops.sum_over("sequence", x.sum(1, keepdims=True))  # here


@breaks(ALONG_TOKENS)
def attention_by_hand(m, x, ops):
    def attend(q, kv):
        kv = jnp.repeat(kv, q.shape[2] // kv.shape[2], axis=2)
        scores = jnp.einsum("bshk,bthk->bhst", q, kv)  # here
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9)  # here
        return jnp.einsum("bhst,bthk->bshk", jax.nn.softmax(scores), kv)

    return m.through_heads(x, ops, attend)


@breaks(ALONG_TOKENS)
def attention_in_one_einsum(m, x, ops):
    return m.through_heads(x, ops, lambda q, kv: 0.1 * jnp.einsum("bshk,bthk,bthv->bshv", q, q, q))  # here


@breaks(ALONG_TOKENS)
def places_from_arange(m, x, ops):
    return m.through_mlp(x, ops, lambda up: up * jnp.cos(jnp.arange(up.shape[1]))[:, None])  # here


@breaks(ALONG_TOKENS)
def places_from_numpy(m, x, ops):
    return m.through_mlp(x, ops, lambda up: up * np.cos(np.arange(up.shape[1]))[:, None])  # here


@breaks("cp decoding")
def another_scale_on_long_rows(m, x, ops):
    return m.through_mlp(x, ops, lambda up: up * (2.0 if up.shape[1] > 12 else 1.0))  # here


@breaks("packing decoding")
def pairs_of_tokens(m, x, ops):
    pairs = x.reshape(len(x), -1, 2, x.shape[2])  # here
    return (pairs * pairs[:, :, :1]).reshape(x.shape)


@breaks(f"tp {ALONG_TOKENS}")
def fourier_transform(m, x, ops):
    return 0.1 * jnp.fft.fft(x, axis=1).real  # here


@breaks("tp")
def positions_before_project_in(m, x, ops):
    return x * jnp.cos(ops.positions)[..., None]  # here


# Rows.


@breaks("rows")
def mean_over_rows(m, x, ops):
    return x * x.mean(0)  # here


@breaks(f"rows tp {ALONG_TOKENS}")
def scan_over_flattened_rows(m, x, ops):
    return 0.1 * x.reshape(-1, x.shape[2]).cumsum(0).reshape(x.shape)  # here


@breaks("rows")
def first_row_only(m, x, ops):
    return jnp.tanh(x[0])[None]  # here


@breaks("rows tp cp")
def reports_a_mean(m, x, ops):
    ops.report("size", (x * x).mean(), loss_weight=1.0)  # here
    return x


@breaks("rows tp cp")
def reports_a_weight(m, x, ops):
    ops.report("size", (m.square[...] ** 2).sum(), loss_weight=1.0)  # here
    return x


@breaks("rows tp cp")
def normalises_its_gradient(m, x, ops):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, dx: (0.01 * dx / jnp.sqrt((dx * dx).sum()),))
    return same(x)  # here


# Heads and columns.


@breaks("tp")
def norm_over_all_heads(m, x, ops):
    (q,) = ops.project_in(x, m.q)
    return ops.project_out(m.norm(q), m.out)  # here


@breaks("tp")
def softmax_over_columns(m, x, ops):
    return m.through_mlp(x, ops, lambda up: jax.nn.softmax(up))  # here


@breaks("tp")
def fixed_number_of_heads(m, x, ops):
    (q,) = ops.project_in(x, m.q)
    heads = q.reshape(*q.shape[:2], m.heads, m.head_dim)  # here
    return ops.project_out(jax.nn.softmax(heads).reshape(q.shape), m.out)


@breaks("tp")
def fixed_number_of_heads_of_any_width(m, x, ops):
    (q,) = ops.project_in(x, m.q)
    heads = q.reshape(*q.shape[:2], m.heads, -1)  # here
    return ops.project_out(jax.nn.softmax(heads).reshape(q.shape), m.out)


@breaks("tp")
def bare_matmul_out(m, x, ops):
    (up,) = ops.project_in(x, m.up)
    return up @ m.down[...]  # here


@breaks("tp")
def bare_matmuls(m, x, ops):
    return jnp.tanh(x @ m.up[...]) @ m.down[...]  # here


@breaks("tp")
def bare_matmuls_and_a_sum(m, x, ops):
    return ops.sum_over("mlp", jnp.tanh(x @ m.up[...]) @ m.down[...])  # here


@breaks("tp")
def gate_and_up_as_halves(m, x, ops):
    (both,) = ops.project_in(x, m.up)
    gate, up = jnp.split(both, 2, axis=-1)  # here
    return ops.project_out(jnp.concatenate([gate * up, up], -1), m.down)


@breaks("tp")
def a_slope_for_each_head(m, x, ops):
    return m.through_heads(x, ops, lambda q, kv: q * 0.5 ** jnp.arange(q.shape[2])[:, None])  # here


@breaks("tp")
def scale_by_its_own_width(m, x, ops):
    return m.through_mlp(x, ops, lambda up: up * up.shape[-1] ** -0.5)  # here


@breaks("tp")
def sum_over_what_is_whole(m, x, ops):
    return ops.sum_over("heads", (x * x).sum(-1, keepdims=True))  # here


@breaks("tp")
def tiled_keys(m, x, ops):
    return m.through_heads(x, ops, lambda q, kv: q * jnp.tile(kv, (1, 1, q.shape[2] // kv.shape[2], 1)))  # here


# Experts.


@breaks("ep")
def experts_by_einsum(m, x, ops):
    return jnp.einsum("bsd,ed->bsd", x, ops.sum_over("mlp", m.mixture.experts.up[...].sum(2)))  # here


@breaks("tp")
def experts_with_a_residual(m, rows, ops):
    return jnp.tanh(rows) + MLP.__call__(m, rows, ops)


@breaks("everything")
def experts_that_mix_rows(m, rows, ops):
    return MLP.__call__(m, rows - rows.mean(0), ops)  # here


# These keep the rule.


@breaks()
def flattened_tokens(m, x, ops):
    return jnp.tanh(x.reshape(-1, x.shape[2]) @ m.square[...]).reshape(x.shape) + m.through_mlp(x, ops, jax.nn.gelu)


@breaks()
def three_operand_einsums(m, x, ops):
    mixed = jnp.einsum("bsd,de,ef->bsf", x, m.square[...], m.square[...])
    return m.through_heads(mixed, ops, lambda q, kv: jnp.einsum("bshk,bshj,bshj->bshk", q, q, q))


@breaks()
def queries_and_keys_side_by_side(m, x, ops):
    def attend(q, kv):
        q, k = jnp.split(jax.nn.standardize(jnp.concatenate([q, kv], axis=2)), [q.shape[2]], axis=2)
        return ops.attend(q, k, kv)

    return m.through_heads(x, ops, attend)


@breaks()
def repeated_keys_and_heads_first(m, x, ops):
    def attend(q, kv):
        kv = jnp.repeat(kv.swapaxes(1, 2), q.shape[2] // kv.shape[2], axis=1).swapaxes(1, 2)
        return ops.attend(q.at[..., :2].set(q[..., ::-1][..., :2]), kv, jnp.pad(kv[..., 1:], [(0, 0)] * 3 + [(1, 0)]))

    return m.through_heads(x, ops, attend)


@breaks()
def one_key_head_from_a_whole_weight(m, x, ops):
    key = ops.gather(ops.project(x, m.square))[:, :, None, : m.head_dim]
    return m.through_heads(x, ops, lambda q, kv: ops.attend(q, key, key))


@breaks()
def indexing_by_arange(m, x, ops):
    rows, best = x.reshape(-1, x.shape[2]), lax.top_k(x, 2)[1]
    each = jnp.arange(len(rows))[:, None], best.reshape(-1, 2)
    picked = x[jnp.arange(len(x))[:, None], jnp.arange(x.shape[1]), best[..., 0]]
    return jnp.zeros_like(rows).at[each].set(rows[each]).reshape(x.shape) * picked[..., None]


@breaks()
def sorting_and_counting(m, x, ops):
    best = jnp.argsort(x)[..., -2:]
    counts = jnp.zeros(x.shape[2]).at[best].add(ops.is_token[..., None] * 1.0)
    ops.report("counts", counts)
    ops.report(
        "size", sum(jnp.where(ops.is_token, it.mean(-1) ** 2, 0).sum() for it in (x, 2 * x)) / 2, loss_weight=1.0
    )
    return x * jnp.take_along_axis(x, best, -1).sum(-1, keepdims=True) + x.cumsum(-1) * jax.nn.one_hot(best[..., 0], 16)


@breaks()
def loops_and_branches(m, x, ops):
    def step(state, _):
        return m.through_mlp(x, ops, jnp.tanh) + jax.checkpoint(jnp.sin)(state), None

    state = lax.scan(step, jnp.zeros_like(x), length=2)[0] + jax.vmap(jax.vmap(lambda it: it[::-1]))(x)
    state = lax.cond(ops.of_this_layer([True, False]), jnp.tanh, jnp.zeros_like, state)
    scale = lax.while_loop(lambda it: it[0] < 2, lambda it: (it[0] + 1, jnp.cos(it[1])), (0, lax.stop_gradient(x)))[1]
    return scale * lax.map(jax.nn.softmax, state.swapaxes(0, 1)).swapaxes(0, 1)


@breaks()
def clips_its_gradient(m, x, ops):
    @jax.custom_vjp
    def scaled(x, gain):
        return x * gain

    def backward(saved, dy):
        return jnp.clip(dy * saved[1], -1e-3, 1e-3), (dy * saved[0]).sum((0, 1))

    scaled.defvjp(lambda x, gain: (x * gain, (x, gain)), backward)
    return m.through_mlp(x, ops, lambda up: scaled(up, m.gain[...]))


@breaks()
def norm_with_sum_over(m, x, ops):
    def norm(up):
        return up * lax.rsqrt(ops.sum_over("mlp", jnp.einsum("bsf,bsf->bs", up, up))[..., None] / m.width + 1e-6)

    return m.through_mlp(x, ops, norm)


@breaks()
def solves_within_each_head(m, x, ops):
    def solve(q, kv):
        matrix = 4 * jnp.eye(m.head_dim) + jnp.tanh(q[..., None] * q[..., None, :])
        return jnp.linalg.solve(matrix, jax.scipy.linalg.solve_triangular(matrix, q[..., None]))[..., 0]

    return m.through_heads(x, ops, solve)


@breaks()
def plain_experts(m, x, ops):
    return m.mixture(x, ops)
