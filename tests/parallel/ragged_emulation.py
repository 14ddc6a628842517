"""A CPU cannot run `ragged_all_to_all`. This follows JAX's description, and writes NaN if the two ends disagree."""

import jax.numpy as jnp
import pytest
from jax import lax


def emulated(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    own, ranks = lax.axis_index(axis_name), lax.axis_size(axis_name)
    operands, *lists = lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
    # Of the updates for this rank, by sender.
    starts, sizes, lands = (each.reshape(ranks, ranks, -1)[:, own].ravel() for each in lists)
    offsets = jnp.arange(len(output))[:, None] - lands
    is_in = (offsets >= 0) & (offsets < sizes)
    update = is_in.argmax(1)
    rows = operands.at[update // (len(sizes) // ranks), starts[update] + jnp.arange(len(output)) - lands[update]]
    fits = (sizes == recv_sizes).all() & (lands + sizes <= len(output)).all() & (is_in.sum(1) <= 1).all()
    return jnp.where(fits, jnp.where(is_in.any(1)[:, None], rows.get(mode="fill"), output), jnp.nan)


@pytest.fixture(autouse=True)
def ragged_all_to_all_as_documented(monkeypatch):
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated)
