"""The CPU's forms of gathers and scatters give the plain ones' results, with no transposed array."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor.ordering import in_order

AXES = ("ep", "dp")


def compiled(on_device, x):
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(3, 2), ("dp", "ep"))
    function = jax.shard_map(on_device, mesh=mesh, in_specs=P(AXES), out_specs=P(AXES), check_vma=False)
    return jax.jit(function).lower(x).compile()


def collective_layouts(program):
    return re.findall(r"\{([\d,]+)\} (?:all-gather|reduce-scatter)\(", program.as_text())


@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.parametrize("collective", [collectives.all_gather, collectives.reduce_scatter])
def test_along_an_inner_dimension(collective, dimension):
    x = np.random.default_rng(0).integers(100, size=(12, 18, 24)).astype(np.float32)

    def on_device(shard):
        return collective(shard, AXES, dimension)

    plain, ours = compiled(on_device, x), compiled(in_order(on_device), x)
    np.testing.assert_array_equal(ours(x), plain(x))
    assert collective_layouts(plain) != ["2,1,0"]
    assert collective_layouts(ours) == ["3,2,1,0"]
