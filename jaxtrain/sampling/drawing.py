"""Draws a token for each slot from logits that are split over the vocabulary, by the steps of transformers.

The token is the one with the largest logit plus Gumbel noise. The noise is a hash of the slot's key, the position and
the id, so no layout or batch can change it, and nothing is sorted. In the names, b is slots, v this device's ids and t
the places of a text.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import Axes


class Texts(NamedTuple):
    """Each slot's prompt and reply so far."""

    ids_bt: Array
    lengths_b: Array
    keys_b2: Array


@dataclasses.dataclass(frozen=True)
class Drawing:
    how: Decoding
    """Its temperature is not read here, since that may change without another compilation."""
    known_ids: int
    """Only so many of the first are drawn."""
    axes: Axes = ()
    """Those that split the vocabulary."""

    def __call__(self, logits_bv: Array, texts: Texts, temperature: Array) -> tuple[Array, Array]:
        """The ids, and their log-probabilities at that temperature before any filter. At 0, it takes the likeliest."""
        ids_v = collectives.rank(self.axes) * logits_bv.shape[1] + jnp.arange(logits_bv.shape[1])
        divisor = jnp.where(temperature > 0, temperature, 1)
        allowed_bv = self._allowed(logits_bv, ids_v, texts)
        scores_bv = self._among_the_top((allowed_bv - self._max(allowed_bv)[:, None]) / divisor)
        noisy_bv = lax.cond(temperature > 0, lambda: scores_bv + _gumbel(ids_v, texts), lambda: scores_bv)
        if self.how.min_p:
            noisy_bv = jnp.where(jnp.exp(scores_bv) >= self.how.min_p, noisy_bv, -jnp.inf)
        ids_b = self._in_nucleus(scores_bv, noisy_bv, ids_v) if self.how.top_p < 1 else self._argmax(noisy_bv, ids_v)
        tempered_bv = (logits_bv - self._max(logits_bv)[:, None]) / divisor
        return ids_b, self._at(tempered_bv, ids_v, ids_b) - jnp.log(self._sum(jnp.exp(tempered_bv)))

    def _allowed(self, logits_bv: Array, ids_v: Array, texts: Texts) -> Array:
        how, (ids_bt, lengths_b, _) = self.how, texts
        places_t = jnp.arange(ids_bt.shape[1])
        is_written_bt = places_t < lengths_b[:, None]

        def among(chosen_bt: Array) -> Array:
            own_bt = jnp.where(chosen_bt & (ids_bt >= ids_v[0]), ids_bt - ids_v[0], len(ids_v))
            return jnp.zeros(logits_bv.shape, bool).at[jnp.arange(len(own_bt))[:, None], own_bt].set(True, mode="drop")

        if (penalty := how.repetition_penalty) != 1:
            lowered_bv = jnp.where(logits_bv < 0, logits_bv * penalty, logits_bv / penalty)
            logits_bv = jnp.where(among(is_written_bt), lowered_bv, logits_bv)
        is_barred = (ids_v >= self.known_ids) | jnp.isin(ids_v, jnp.array(how.suppress_tokens, jnp.int32))
        if 0 < (size := how.no_repeat_ngram_size) <= len(places_t):

            def also_alike(back: Array, alike_bt: Array) -> Array:
                latest_b1 = jnp.take_along_axis(ids_bt, (lengths_b - back)[:, None], 1, mode="clip")
                return alike_bt & (jnp.roll(ids_bt, back, 1) == latest_b1)

            is_barred |= among(lax.fori_loop(1, size, also_alike, is_written_bt & (places_t >= size - 1)))
        return jnp.where(is_barred, -jnp.inf, logits_bv)

    def _among_the_top(self, scores_bv: Array) -> Array:
        """Those that `top_k` leaves. Ties with the last stay."""
        if not (count := self.how.top_k) or count >= self.known_ids:
            return scores_bv
        candidates = collectives.all_gather(lax.top_k(scores_bv, min(count, scores_bv.shape[1]))[0], self.axes, 1)
        least_b1 = (candidates if candidates.shape[1] == count else lax.top_k(candidates, count)[0]).min(1)[:, None]
        return jnp.where(scores_bv >= least_b1, scores_bv, -jnp.inf)

    def _in_nucleus(self, scores_bv: Array, noisy_bv: Array, ids_v: Array) -> Array:
        """A draw outside the nucleus rules out all that is no likelier, and the same noise picks among the rest."""
        shares_bv = jnp.exp(scores_bv)
        limit_b = self.how.top_p * self._sum(shares_bv)

        def draw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            ids_b = self._argmax(jnp.where(scores_bv > carry[0][:, None], noisy_bv, -jnp.inf), ids_v)
            own_b = self._at(scores_bv, ids_v, ids_b)
            is_outside_b = (self._sum(jnp.where(scores_bv > own_b[:, None], shares_bv, 0)) >= limit_b) & (own_b < 0)
            return jnp.where(is_outside_b, own_b, carry[0]), ids_b, (is_outside_b & (own_b > carry[0])).any()

        start = jnp.full(len(limit_b), -jnp.inf), jnp.zeros(len(limit_b), jnp.int32), jnp.array(True)
        return lax.while_loop(lambda carry: carry[2], draw, start)[1]

    def _argmax(self, x_bv: Array, ids_v: Array) -> Array:
        """The lowest id, among equals."""
        highest_b = self._max(x_bv)
        own_b = jnp.where(x_bv == highest_b[:, None], ids_v, self.known_ids - 1).min(1)
        return -collectives.all_max(-own_b, self.axes)

    def _at(self, x_bv: Array, ids_v: Array, ids_b: Array) -> Array:
        return self._sum(jnp.where(ids_v == ids_b[:, None], x_bv, 0))

    def _max(self, x_bv: Array) -> Array:
        return collectives.all_max(x_bv.max(1), self.axes)

    def _sum(self, x_bv: Array) -> Array:
        return collectives.all_reduce(x_bv.sum(1), self.axes)


def _gumbel(ids_v: Array, texts: Texts) -> Array:
    first_b1, second_b1 = jnp.split(_scrambled(texts.keys_b2 + _scrambled(texts.lengths_b)[:, None]), 2, 1)
    bits_bv = _scrambled(_scrambled(ids_v.astype(jnp.uint32) ^ first_b1) + second_b1)
    # A small share gives a large noise, and near 0 fp32 keeps all 32 bits. So rare tokens have their chance too.
    share_bv = jnp.minimum((bits_bv.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-share_bv))


def _scrambled(x: Array) -> Array:
    """MurmurHash3's finaliser. JAX's own generator would take as long as the head on a CPU."""
    x = x.astype(jnp.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
