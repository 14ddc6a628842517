import math
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain import viz
from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.job import user_code
from jaxtrain.parallel.context.attention import zigzag_order
from jaxtrain.parallel.layout import MESH_AXES, Layout
from jaxtrain.viz.layouts.holdings import Device

LAYOUTS = [
    ("dp=2,tp=2,pp=2", ["parallel.zero=3", "parallel.schedule=dualpipe_v", "model.layers=6"]),
    ("dp=4,tp=8", ["parallel.zero_group=2"]),
    ("dp=3,cp=2,ep=2", ["model.preset=tiny-moe", "train.global_batch=12"]),
    ("tp=2,cp=2,pp=2", ["parallel.zero=0", "parallel.context=ulysses"]),
    ("tp=2,pp=2,ep=2", ["model.family=deepseek", "parallel.zero=3"]),
    ("dp=3,tp=2", ["model.family=gpt-oss", "train.pad_batch=true"]),
]


def devices_of(mesh, settings):
    layout = Layout(resolve(load_config(*settings, mesh=mesh)))
    return [Device(layout, index) for index in range(layout.config.mesh.devices)]


def indices(spans):
    return [index for span in spans for index in span]


@pytest.mark.parametrize(("mesh", "settings"), LAYOUTS)
def test_weight_shards_are_those_that_jax_gives_each_device(mesh, settings):
    devices = devices_of(mesh, settings)
    layout = devices[0].layout
    real = Mesh(np.reshape(jax.devices()[: len(devices)], list(layout.axis_sizes.values())), MESH_AXES)
    for name, split in layout.splits.items():
        sharding = NamedSharding(real, PartitionSpec(*(axes or None for axes in split.spec)))
        for device, slices in sharding.devices_indices_map(split.padded_shape).items():
            drawn = devices[device.id].weight(name).stored
            for axis, size, cut in zip(drawn, split.weight.shape, slices, strict=True):
                whole = layout.layer_slots[split.weight.group].layers.ravel() if axis == "layer" else range(size)
                assert indices(drawn[axis]) == sorted(set(whole[cut]) - {-1}), (name, device, axis)


@pytest.mark.parametrize(("mesh", "settings"), LAYOUTS)
def test_the_shards_of_an_activation_add_up_to_the_whole(mesh, settings):
    devices = devices_of(mesh, settings)
    for name, first in devices[0].activations().items():
        parts = {tuple(device.activations()[name].stored.values()) for device in devices}
        held = sum(math.prod(len(indices(spans)) for spans in part) for part in parts)
        assert held == math.prod(first.shape), name


def test_tokens_are_placed_as_the_model_places_them():
    devices = devices_of("cp=4,tp=2", [])
    held = [indices(device.activations()["between blocks"].stored["seq"]) for device in devices]
    assert held == zigzag_order(128, 4).reshape(8, -1).tolist()


def test_copies_share_a_colour_and_shards_do_not():
    def colours(zero):
        picture = viz.weights(load_config(f"parallel.zero={zero}", mesh="dp=2,tp=2"), ["layers.mlp.up"])
        # A cell's boxes: border, paper, gathered part, stored part.
        return [box["fill"] for box in picture.tables["boxes"][3::4]]

    first, second, *copies = colours(0)
    assert first != second and copies == [first, second]
    assert len(set(colours(1))) == 4


def test_more_parts_than_colours_are_numbered_and_wrapped():
    config = load_config("model.preset=llama3-8b", mesh="dp=4,tp=8,pp=2")
    picture = viz.weights(config, ["*.q", "final_norm"], devices=range(64))
    numbers = [int(label["text"]) for label in picture.tables["labels"] if label["size"] == 9]
    by_band = np.reshape(numbers, (4, 2, 16))
    assert by_band[:, 0].ravel().tolist() == list(range(64))
    assert by_band[:, 1].ravel().tolist() == [device // 8 % 4 for device in range(64)]
    assert "equal numbers are copies" in picture.svg() and picture.drawing.width < 900


def test_by_default_every_axis_has_several_ranks_in_the_picture():
    labels = viz.weights(load_config("model.preset=llama3-8b", mesh="dp=4,tp=8,pp=2")).tables["labels"]
    assert {"pp 1", "dp 1", "tp 3"} <= {label["text"] for label in labels}


def test_a_stage_without_a_groups_layers_is_drawn_holding_none_of_it():
    config = load_config("model.preset=deepseek-v3", mesh="pp=2")
    tips = {box["tip"] for box in viz.weights(config, ["dense.mlp.up", "layers.mlp_norm"]).tables["boxes"]}
    assert {tip.partition(", hidden")[0] for tip in tips} == {
        "dense.mlp.up on GPU 0: layer 0–2",
        "dense.mlp.up on GPU 1: layer none",
        "layers.mlp_norm on GPU 0: layer 3–30",
        "layers.mlp_norm on GPU 1: layer 31–60",
    }
    assert {"inside the MLP", "inside the shared experts"} <= devices_of("pp=2", ["model.preset=deepseek-v3"])[
        0
    ].activations().keys()


@pytest.mark.parametrize("family", ["llama", "gemma", "olmo", "gpt-oss", "deepseek", "qwen2-moe", "heron"])
def test_every_familys_parts_add_up_to_its_parameters(family):
    user_code.import_all([str(Path(__file__).parents[2] / "examples/heron.py")])
    devices = devices_of("dp=2,tp=2,pp=2", [f"model.family={family}", "lora.rank=2"])
    for name, weight in devices[0].layout.blueprint.weights.items():
        parts = {tuple(device.weight(name).stored.values()) for device in devices}
        assert sum(math.prod(len(indices(spans)) for spans in part) for part in parts) == weight.size, name
    config = devices[0].layout.config
    assert viz.weights(config).tables["boxes"] and viz.activations(config).tables["boxes"]


def test_a_large_mesh_shows_some_devices_and_says_so():
    config = load_config("model.preset=llama3-405b", mesh="dp=128,tp=8,pp=16")
    assert "(16 of 16,384 devices)" in repr(viz.weights(config))
    assert "GPU 16383" in [label["text"] for label in viz.activations(config, devices=[0, 16383]).tables["labels"]]


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ("dp=-1", {}, "how many devices"),
        ("tp=3", {}, "tp=2 would work"),
        ("tp=2", {"devices": [2]}, "devices 0 to 1"),
        ("tp=2", {"names": ["embd"]}, "Did you mean embed"),
    ],
)
def test_what_cannot_be_drawn_is_explained(mesh, options, message):
    with pytest.raises(InputError, match=message):
        viz.weights(load_config(mesh=mesh), **options)
