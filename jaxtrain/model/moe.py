"""A mixture of experts. In the names, b is batch, s sequence, d hidden, e experts and c a token's choices."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxtrain.kernels.matmul import exact_matmul
from jaxtrain.model.operations import Operations
from jaxtrain.model.parts import MLP
from jaxtrain.model.weights import Sizes, weight
from jaxtrain.tracing.saving import keep


def _against_the_load(rate: float, reports: Mapping[str, Array]) -> Array:
    load = reports["expert_load"].astype(jnp.float32)
    return rate * jnp.sign(load.mean() - load)


class MixtureOfExperts(nnx.Module):
    """By default the experts are SwiGLU. Reports `balance_loss`, `router_z_loss` and `expert_load`.

    Node-limited routing rates a group by its best `rated_by` experts; by default, as many as a token takes from it.
    `shared` takes the place of `model.shared_experts`.
    """

    def __init__(
        self,
        sizes: Sizes,
        experts: nnx.Module | None = None,
        rated_by: int | None = None,
        shared: nnx.Module | None = None,
    ) -> None:
        self.model = model = sizes.model
        self.rated_by = rated_by
        steer = functools.partial(_against_the_load, model.balance_bias_rate) if model.balance_bias_rate else None
        self.router = weight(sizes, "hidden score", "router")
        self.balance_bias = weight(sizes, "score", "balance_bias", trains=False, steer=steer)
        self.experts = experts or MLP(sizes, each="expert")
        self.shared = shared or (MLP(sizes, width="shared_mlp") if model.shared_experts else None)

    def __call__(self, x_bsd: Array, ops: Operations) -> Array:
        x_bsd = keep(x_bsd, "cheap")
        out_bsd = ops.run_experts(self.experts, x_bsd, *self.route(self.logits(x_bsd), ops))
        return out_bsd if self.shared is None else out_bsd + self.shared(x_bsd, ops)

    def logits(self, x_bsd: Array) -> Array:
        """In fp32, since rounding would flip close choices."""
        return keep(exact_matmul(x_bsd, self.router[...]), "costly")

    def route(self, logits_bse: Array, ops: Operations) -> tuple[Array, Array]:
        """Each token's experts and their gates. Padding chooses none."""
        model, is_token_bs = self.model, ops.is_token
        scores_bse = jax.nn.softmax(logits_bse) if model.router == "softmax" else jax.nn.sigmoid(logits_bse)
        preferences = lax.stop_gradient(scores_bse + self.balance_bias[...])
        chosen_bsc = keep(jnp.where(is_token_bs[..., None], self.choose(preferences), model.experts), "decision")
        picks_bsce = chosen_bsc[..., None] == jnp.arange(model.experts)
        gates_bsc = jnp.where(picks_bsce, scores_bse[:, :, None], 0.0).sum(-1)
        if model.normalize_top_k:
            gates_bsc /= jnp.where(is_token_bs[..., None], gates_bsc.sum(-1, keepdims=True) + 1e-20, 1.0)
        counts_be = picks_bsce.sum((1, 2))
        z_loss = jnp.where(is_token_bs, jax.nn.logsumexp(logits_bse, -1) ** 2, 0.0).sum()
        ops.report("balance_loss", self._balance_loss(scores_bse, counts_be, ops), model.balance_loss)
        ops.report("router_z_loss", z_loss, model.router_z_loss)
        ops.report("expert_load", counts_be.sum(0))
        return chosen_bsc, gates_bsc * model.router_scale

    def choose(self, preferences_bse: Array) -> Array:
        model = self.model
        if model.top_groups < model.expert_groups:
            grouped = preferences_bse.reshape(*preferences_bse.shape[:2], model.expert_groups, -1)
            best = min(self.rated_by or max(1, model.top_k // model.top_groups), grouped.shape[-1])
            ratings = lax.top_k(grouped, best)[0].sum(-1)
            allowed = (lax.top_k(ratings, model.top_groups)[1][..., None] == jnp.arange(model.expert_groups)).any(-2)
            preferences_bse = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(preferences_bse.shape)
        return lax.top_k(preferences_bse, model.top_k)[1]

    def _balance_loss(self, scores_bse: Array, counts_be: Array, ops: Operations) -> Array:
        """Per sequence or step, experts × Σ (share of its choices) × (mean probability), times its number of tokens.

        The loss is linear in the probabilities, so only the counts need summing over the devices that share a row.
        """
        if self.model.counts_load_first:
            counts_be = ops.load_of_the_step(self.model.experts)[None]
        else:
            counts_be = keep(ops.sum_over("sequence", counts_be), "decision")
        shares_be = counts_be / jnp.maximum(counts_be.sum(-1, keepdims=True), 1)
        probabilities_bse = jnp.where(ops.is_token[..., None], scores_bse / scores_bse.sum(-1, keepdims=True), 0.0)
        return self.model.experts * (shares_be * probabilities_bse.sum(1)).sum()
