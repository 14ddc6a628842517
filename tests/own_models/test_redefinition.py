"""After a notebook's cell changes what a family is made of, every command sees today's code."""

import numpy as np
import pytest

from jaxtrain import planner
from jaxtrain.config import resolve
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from tests.layouts import random_weights
from tests.own_models.layers import config_of
from tests.sampled import logits_of

FIRST_CELL = """
import functools, types, jax, jax.numpy as jnp, numpy as np
from flax import nnx
from jaxtrain.families import Family, register
from jaxtrain.model import *

AXIS, OPTIONS, AXES, SETTINGS, CALLS = -1, {"axis": -1}, np.array([-1]), types.SimpleNamespace(axis=-1), []

def activation(x):
    return x.cumsum(AXIS)

def by_row(_, x):
    return None, x.cumsum(OPTIONS["axis"])

class Inner(nnx.Module):
    axis = -1

    def __call__(self, x):
        return activation(x).cumsum(self.axis).cumsum(int(AXES[0])).cumsum(SETTINGS.axis)

class Block(nnx.Module):
    def __init__(self, sizes):
        self.mlp, self.inner = MLP(sizes), Inner()

    def __call__(self, x, ops):
        CALLS.append(x.shape)
        return self.mlp(self.inner(jax.lax.scan(by_row, None, x[None])[1][0]), ops)

def build(sizes):
    layers = Layers(Block(sizes), sizes.model.layers)
    return Decoder(embed=Embedding(sizes), layers=layers, final_norm=RMSNorm(sizes), head=Head(sizes))

register(Family("edited", build))
"""


def notebook():
    cells = {"__name__": "cells"}
    exec(FIRST_CELL, cells)
    return cells


@pytest.mark.parametrize(
    "cell",
    [
        "class Inner(nnx.Module):\n    def __call__(self, x): return x.cumsum(1)",
        "def activation(x): return x.cumsum(1)",
        "AXIS = 1",
        "OPTIONS['axis'] = 1",
        "AXES[0] = 1",
        "SETTINGS.axis = 1",
        "Inner.axis = 1",
        "Inner.__call__ = lambda self, x: x.cumsum(1)",
        "activation.__code__ = (lambda x: x.cumsum(1)).__code__",
    ],
)
def test_a_cell_that_makes_the_layer_mix_tokens_is_noticed(cell):
    cells, config = notebook(), config_of("edited", "cp=2", "train.micro_batch=1")
    resolve(config)
    exec(cell, cells)
    with pytest.raises(InputError, match="cp=2 would change"):
        resolve(config)


def test_other_cells_and_the_layers_own_notes_keep_the_caches():
    cells, config = notebook(), config_of("edited")
    before = blueprint_of(resolve(config).model)
    exec("unrelated = 1; AXIS = -1", cells)
    assert cells["CALLS"] and blueprint_of(config.model) is before


@pytest.mark.slow
def test_plans_and_generated_logits_follow_a_new_class():
    def measured():
        return planner.predict(config).flops, logits_of(config.model, weights, np.ones((1, 1), int))

    cells, config = notebook(), config_of("edited")
    weights = random_weights(config)
    flops, logits = measured()
    exec("class Inner(nnx.Module):\n    def __call__(self, x): return x @ jnp.ones((16, 16))", cells)
    new_flops, new_logits = measured()
    assert new_flops == flops + 2 * 2 * 2 * 16 * 16 * 4 * 16 and not np.allclose(new_logits, logits)


def test_an_error_in_building_shows_the_cells_own_lines():
    exec("class Inner(nnx.Module):\n    def __init__(self): self.size = WIDTH", notebook())
    with pytest.raises(InputError, match=r"(?s)in Block.__init__.*in Inner.__init__\nNameError"):
        resolve(config_of("edited"))
