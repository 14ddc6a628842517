"""A causal convolution of each channel by itself. In the names, b is batch, s sequence, c channels and t taps."""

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
        out_bsc, sees_bs = self._x_bsc * self._taps_ct[:, reach], self._goes_on_bs
        for tap in reversed(range(reach)):
            out_bsc += jnp.where(sees_bs[..., None], inputs[:, tap : tap + length], 0) * self._taps_ct[:, tap]
            sees_bs &= goes_on[:, tap : tap + length]
        stays = jnp.stack([goes_on[:, length + place + 1 :].all(1) for place in range(reach)], 1)
        return jnp.where(stays[..., None], inputs[:, length:], 0).mT, out_bsc.astype(self._x_bsc.dtype)

    def summary(self) -> Array:
        """The state that follows a blank one, and 1 if no document starts here."""
        state = self.run(self.blank())[0]
        unbroken = jnp.broadcast_to(self._goes_on_bs.all(1)[:, None, None], (*state.shape[:2], 1))
        return jnp.concatenate([state, unbroken.astype(state.dtype)], -1)

    def advance(self, state: Array, summary: Array) -> Array:
        left = state[self._length :] * summary[-1]
        return summary[:-1] + jnp.pad(left, (0, self._reach - len(left)))


short_convolution = Summarised(_Convolution, is_element_wise=True)
