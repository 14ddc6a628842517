import itertools
from xml.etree import ElementTree

import jax
import pytest

from jaxtrain import viz
from jaxtrain.analysis import counting
from jaxtrain.config import MeshShape, load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.step.program import StepProgram
from jaxtrain.viz.layouts import links, mesh
from jaxtrain.viz.layouts.canvas import Canvas
from jaxtrain.viz.layouts.grid import Grid

SMALL = ("model.layers=4", "model.kv_heads=2", "parallel.zero_group=2")
CONFIG = resolve(load_config(*SMALL, mesh="dp=4,tp=4,pp=2"))


@pytest.fixture(scope="module")
def exchanges():
    return links.exchanges(CONFIG)


@pytest.fixture
def draw(monkeypatch, exchanges):
    """The devices of each colour, and the picture's text. The step is traced only once."""
    monkeypatch.setattr(links, "exchanges", lambda config: exchanges)

    def draw(pick, device):
        root = ElementTree.fromstring(viz.mesh(CONFIG, pick=pick, device=device).svg())
        (cells,) = [group for group in root.iter() if "cells_marks" in group.get("class", "")]
        colours = {}
        for index, cell in enumerate(cells):
            colours.setdefault(cell.get("fill"), []).append(index)
        del colours[mesh.OTHER]
        return colours, list(root.itertext())

    return draw


def test_the_collectives_are_those_of_the_step_on_real_devices(exchanges):
    counts = counting.count(StepProgram(CONFIG, jax.devices()).trace_step().jaxpr)
    for entry in counts.collectives:
        alike = [it.bytes for it in exchanges if (it.kind, counting.users_axes(it.axes)) == (entry.kind, entry.axes)]
        assert sum(alike) == pytest.approx(entry.bytes)
    assert len({exchange.name for exchange in exchanges}) == len(exchanges)


def test_a_weights_copies_and_zero_group_are_coloured(draw):
    colours, text = draw("layers.attention.k", 21)
    # Two tp ranks share a key head, and the second ZeRO group repeats the first.
    assert colours == {mesh.COPY: [20, 21, 28, 29], mesh.PARTNER: [17]}
    assert {"GPU 21 (node 2, pp 1, dp 1, tp 1) holds", "layer 2–3, hidden 64–127, features 0–15"} <= set(text)


@pytest.mark.parametrize(
    ("pick", "inside", "across"),
    [("all_gather over tp", [20, 22, 23], []), ("all_gather over dp", [17], []), ("ppermute over pp", [], [5])],
)
def test_a_collectives_partners_are_coloured_by_their_link(draw, pick, inside, across):
    colours, _ = draw(pick, 21)
    assert (colours.get(mesh.INSIDE, []), colours.get(mesh.ACROSS, [])) == (inside, across)


def test_a_wrong_pick_or_device_is_explained(draw):
    with pytest.raises(InputError, match="Did you mean all_gather over tp"):
        draw("allgather over tp", 0)
    with pytest.raises(InputError, match="devices 0 to 31"):
        draw(None, 32)


@pytest.mark.parametrize("per_node", [4, 8, 72])
@pytest.mark.parametrize("shape", ["dp=1", "dp=7,tp=8", "dp=127,tp=8", "dp=3,tp=2,cp=3,pp=5,ep=2", "dp=32,tp=8,pp=4"])
def test_every_device_has_a_place_of_its_own_inside_the_width(shape, per_node):
    shape = MeshShape.parse(shape)
    cells = Grid(shape, per_node, 900).draw(Canvas(), 0)
    assert len(cells) == shape.devices and all(cell.side >= 8 and cell.x + cell.side <= 900 for cell in cells)
    assert all(b.x >= a.x + a.side if b.y == a.y else b.y >= a.y + a.side for a, b in itertools.pairwise(cells))
    assert cells[-1].y < 600
