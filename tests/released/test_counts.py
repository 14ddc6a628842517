"""The released models compile to the FLOPs, collectives and memory that release 0.1.0 gave them."""

import json
import math
from pathlib import Path

import jax
import pytest

from jaxtrain.analysis.counting import users_axes
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.explanation import explain
from jaxtrain.parallel.layout import Layout

LAYOUTS = json.loads(Path(__file__).with_name("counts.json").read_text())


def assert_experts_cost_less(flops, moved, released):
    """Unused rows are no longer multiplied, and a token travels once. The ranks exchange a few more counts for that."""
    assert flops < 0.9 * released["flops"]
    # Between two ranks, gathering the tokens and scattering the sums stands in for the all-to-alls.
    moved["all_to_all ep"] = moved.pop("all_gather ep") + moved.pop("reduce_scatter ep")
    counts = {"all_reduce ep", "all_reduce tp", "all_reduce ep,tp"}
    assert sum(moved.get(name, 0) for name in counts) < 0.01 * moved["all_to_all ep"]
    assert moved.keys() - counts == released["bytes"].keys() - counts
    for name in moved.keys() - counts:
        if name in ("all_to_all ep", "all_gather tp", "reduce_scatter tp"):
            assert moved[name] < 0.9 * released["bytes"][name], name
        else:
            assert moved[name] == pytest.approx(released["bytes"][name], rel=0.01), name


@pytest.mark.slow
@pytest.mark.parametrize("mesh", LAYOUTS)
def test_a_layout_costs_within_one_percent_of_the_release(mesh):
    by_jax = LAYOUTS[mesh]["jax"]
    released = by_jax.get(jax.__version__) or next(iter(by_jax.values()))
    config = resolve(load_config(*LAYOUTS[mesh]["settings"].split(), mesh=mesh))
    found = explain(config).to_json()
    moved = {f"{each['kind']} {','.join(each['axes'])}": each["bytes"] for each in found["collectives"]}
    for split in Layout(config).splits.values():
        if not split.weight.trains and split.copy_axes:  # The release also reduced the routing bias's zero gradient.
            moved[f"all_reduce {','.join(users_axes(split.copy_axes))}"] += 4 * math.prod(split.working_shape)
    if config.model.experts:
        assert_experts_cost_less(found["flops"], moved, released)
    else:
        assert found["flops"] == pytest.approx(released["flops"], rel=0.01)
        assert moved == pytest.approx(released["bytes"], rel=0.01)
    if jax.__version__ not in by_jax:
        pytest.skip(f"FLOPs and collectives agree, but make.py has not recorded memory with JAX {jax.__version__}")
    for part, size in released["memory"].items():
        assert found["memory"][part] <= 1.01 * size, part
