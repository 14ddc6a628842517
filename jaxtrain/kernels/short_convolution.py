"""A causal convolution of each channel by itself. In the names, b is batch, s sequence, c channels and t taps."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.stretches import Stretch, Summarised


class _Convolution(Stretch):
    """The last tap is a token's own. The state is the latest inputs, with zeros for those of an earlier document."""

    def __init__(self, starts_bs: Array, x_bsc: Array, taps_ct: Array) -> None:
        self._goes_on_bs, self._x_bsc, self._taps_ct = ~starts_bs, x_bsc, taps_ct
        self._length, self._reach = x_bsc.shape[1], taps_ct.shape[1] - 1

    def blank(self) -> Array:
        return jnp.zeros((len(self._x_bsc), len(self._taps_ct), self._reach), self._x_bsc.dtype)

    def run(self, state: Array) -> tuple[Array, Array]:
        length, reach = self._length, self._reach
        inputs = jnp.concatenate([state.mT, self._x_bsc], 1)
        goes_on = jnp.pad(self._goes_on_bs, ((0, 0), (reach, 0)), constant_values=True)
        sees = [jnp.ones_like(self._goes_on_bs)]
        for tap in range(reach, 0, -1):
            sees.insert(0, sees[0] & goes_on[:, tap : tap + length])
        out_bsc = _weighted_sum(jnp.stack(sees).astype(self._taps_ct.dtype), inputs, self._taps_ct.T)
        stays = jnp.stack([goes_on[:, length + place + 1 :].all(1) for place in range(reach)], 1)
        return jnp.where(stays[..., None], inputs[:, length:], 0).mT, out_bsc

    def summary(self) -> Array:
        """The state that follows a blank one, and 1 if no document starts here."""
        state = self.run(self.blank())[0]
        unbroken = jnp.broadcast_to(self._goes_on_bs.all(1)[:, None, None], (*state.shape[:2], 1))
        return jnp.concatenate([state, unbroken.astype(state.dtype)], -1)

    def advance(self, state: Array, summary: Array) -> Array:
        left = state[self._length :] * summary[-1]
        return summary[:-1] + jnp.pad(left, (0, self._reach - len(left)))


def _window(x_bsc: Array, start: int, length: int) -> Array:
    return x_bsc[:, start : start + length]


@jax.custom_vjp
def _weighted_sum(sees_tbs: Array, inputs: Array, taps_tc: Array) -> Array:
    """`sees_tbs` is 1 where a tap stays within the document. JAX's own gradient is up to ten times slower on a CPU."""
    terms = (_window(inputs, n, sees.shape[1]) * sees[..., None] * taps_tc[n] for n, sees in enumerate(sees_tbs))
    return sum(terms, jnp.zeros((), taps_tc.dtype)).astype(inputs.dtype)


def _gradients(saved: tuple[Array, Array, Array], d_out_bsc: Array) -> tuple[None, Array, Array]:
    (sees_tbs, inputs, taps_tc), (_, length, channels) = saved, d_out_bsc.shape
    reach, d_inputs, d_taps = len(taps_tc) - 1, jnp.zeros((), taps_tc.dtype), []
    around = (0, 0), (reach, reach), (0, 0)
    d_padded = jnp.pad(d_out_bsc, around)
    for n, sees_bs1 in enumerate(sees_tbs[..., None]):
        d_later, sees_later = (_window(it, reach - n, length + reach) for it in (d_padded, jnp.pad(sees_bs1, around)))
        d_inputs += d_later * sees_later * taps_tc[n]
        products = _window(inputs, n, length).astype(taps_tc.dtype) * d_out_bsc
        d_taps.append((sees_bs1.reshape(-1, 1) * products.reshape(-1, channels)).sum(0))
    return None, d_inputs.astype(inputs.dtype), jnp.stack(d_taps)


_weighted_sum.defvjp(lambda *operands: (_weighted_sum(*operands), operands), _gradients)

short_convolution = Summarised(_Convolution, is_element_wise=True)
