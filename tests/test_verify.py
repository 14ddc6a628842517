import json

import numpy as np
import pytest
from jax import lax

from jaxtrain import verify
from jaxtrain.checkpoints.resuming import changes_between
from jaxtrain.engine.starting import host_memory
from jaxtrain.engine.verification import Answer, compare, fitted
from jaxtrain.engine.verifying.shrinking import shrunk
from jaxtrain.families import Family, register
from jaxtrain.families.llama import Block
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model import MLP, Attention
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import TENSOR
from tests.families import own
from tests.layouts import small_config

RUN = "--mesh dp=2,tp=2 model.layers=1 model.hidden=32 train.global_batch=2 data.seq_len=32"


@pytest.mark.slow
def test_a_sound_layout_passes(capsys):
    assert verify.main([*RUN.split(), "train.precision=bf16"]) == 0
    printed = capsys.readouterr()
    assert "dp=2,tp=2 matches one device." in printed.out
    assert "Comparing in fp32" in printed.err


@pytest.mark.slow
def test_it_fails_when_a_reduction_is_removed(capsys, monkeypatch):
    def all_reduce_but_not_over_tp(x, axes, all_reduce=collectives.all_reduce):
        return all_reduce(x, tuple(axis for axis in axes if axis not in TENSOR))

    monkeypatch.setattr(collectives, "all_reduce", all_reduce_but_not_over_tp)
    assert verify.main([*RUN.split(), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert set(found["mismatches"]) - {"grad_norm"} == {"layers.attention_norm", "layers.mlp_norm", "final_norm"}
    culprit = found["culprit"]
    assert (culprit["failing"], culprit["matching"], culprit["weight"]) == (["tp=2"], ["dp=1", "dp=2"], "final_norm")


class KnowsItsMesh(MLP):
    """No trace without a mesh can show that its last layer's gradient is wrong under `cp`."""

    def __call__(self, x, ops):
        y = super().__call__(x, ops)
        factor = ops.of_this_layer([1, collectives.ranks(("cp",))])
        return lax.stop_gradient(y) + factor * (y - lax.stop_gradient(y))


@pytest.mark.slow
def test_a_mismatch_names_the_axis_and_the_part_where_it_starts(capsys):
    def build(sizes):
        return own.decoder(sizes, Block(sizes, Attention(sizes), KnowsItsMesh(sizes)))

    register(Family("knows-its-mesh", build))
    assert verify.main([*RUN.split(), "model.family=knows-its-mesh", "model.layers=2", "--mesh", "cp=2"]) == 1
    printed, line = capsys.readouterr().out, KnowsItsMesh.__call__.__code__.co_firstlineno
    assert "The fault lies with cp=2" in printed and "treat each token by itself" in printed
    assert f"first goes wrong at layers.mlp.down of layer 1 ({__file__}:{line})" in printed
    assert "10 of 12 gradients" in printed and "embed" not in printed and "--mesh dp=1 matches" in printed


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_shrunk_and_the_report_says_how(capsys):
    large = [
        "--mesh",
        "tp=2",
        "model.layers=40",
        "model.hidden=256",
        "model.mlp=4096",
        "data.seq_len=32",
        "--memory-gib",
    ]
    assert verify.main([*large, "0.05"]) == 0
    printed = capsys.readouterr().out
    assert "Shrunk to fit one device: model.layers from 40 to 1; model.hidden from 256 to" in printed
    assert verify.main([*large, "1e-6"]) == verify.main([*large, "0"]) == 2
    assert "--memory-gib 1 would work" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mesh", "settings", "expected"),
    [
        ("pp=2", "parallel.schedule=interleaved", {"layers": 4}),
        ("dp=1", "model.sliding_window=4 model.global_layers=[2,5,8]", {"layers": 3, "global_layers": [2]}),
        ("ep=6", "model.family=dense-first model.experts=12 model.dense_layers=2", {"layers": 3, "experts": 6}),
        ("tp=2", "model.heads=6 model.kv_heads=6 model.head_dim=8", {"layers": 1, "heads": 2, "kv_heads": 1}),
    ],
)
def test_shrinking_keeps_the_mesh_and_every_kind_of_layer(mesh, settings, expected):
    config = small_config(mesh, f"model.layers=9 train.global_batch=12 {settings}")
    changes = changes_between(config, shrunk(config, lambda _: 2))
    assert {key: changes[f"model.{key}"][1] for key in expected} == expected


def test_shrinking_stops_as_soon_as_the_model_fits():
    config = small_config("dp=1", "model.hidden=256")
    assert shrunk(config, lambda _: 1) is config
    half = blueprint_of(config.model).parameter_count / 2
    assert shrunk(config, lambda each: blueprint_of(each.model).parameter_count / half).model.hidden == 128


def test_it_names_the_first_and_the_worst_gradient_and_takes_a_missing_one_for_zero():
    one = np.ones(2)
    found = Answer(1.0, 1.0, {"embed": one, "q": 1.1 * one, "down": 3 * one})
    verification = compare("tp=2", found, Answer(1.0, 1.0, {"down": one, "embed": one, "q": one, "bias": 0 * one}))
    assert verification.mismatches == ["q", "down"]
    assert (verification.to_json()["first_mismatch"], verification.to_json()["worst_mismatch"]) == ("q", "down")
    assert str(verification).endswith("tp=2 does NOT match one device in q, down.")
    assert compare("tp=2", found, Answer(1.0, 1.0, found.gradients | {"bias": one})).mismatches == ["bias"]


def test_a_model_is_shrunk_to_the_memory_limit_of_a_container(monkeypatch):
    config = small_config("dp=1", "model.layers=64 model.hidden=256 model.mlp=1024")
    assert fitted(config) == config
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2**28)
    assert fitted(config) == fitted(config, memory_gib=1 / 4) != config
