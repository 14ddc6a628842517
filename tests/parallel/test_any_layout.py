"""The promise itself, on layouts drawn at random: the layout never changes the answer."""

import os
import random

import pytest

from jaxtrain.errors import InputError
from jaxtrain.schedules import NAMES
from tests.families import hybrids, own  # noqa: F401  (They register families.)
from tests.layouts import assert_matches, small_config
from tests.objectives.own import TILTED, assert_objective_matches

pytestmark = pytest.mark.usefixtures("every_collective_is_paired")
# Each draw compiles a program. Set this higher for a longer search.
DRAWS = int(os.environ.get("JAXTRAIN_LAYOUT_DRAWS", 12))
FAMILIES = {"heron": {"model.local_window": 7}, "dense-first": {"model.experts": 4, "model.sliding_window": 9}}
FAMILIES |= {"plover": {"model.pattern": "RARRA"}}
TUNINGS = (
    "lora.rank=3 lora.alpha=5 lora.targets=attention,mlp",
    "train.freeze=embed,q_proj,*_norm",
    "lora.rank=2 train.freeze=o_proj",
    "train.freeze=layers",
    "train.freeze=mlp,embed",
)


def later_settings(rng, settings, mesh):
    """From a generator of their own, which leaves the other draws as they are."""
    found = {"parallel.tp_overlap": settings["parallel.tp_overlap"] or rng.choice([False, False, True, "unsplit"])}
    if settings["train.recompute"] == "selective":
        found["train.recompute"] = rng.choice(["selective", "widening", "experts"])
    if mesh.get("pp", 1) > 1:
        found["parallel.tables"] = rng.choice(["split", "ends"] + ["first"] * (not settings["model.tied"]))
    else:
        found["train.unroll"] = rng.random() < 0.4
    return found


def draw(seed, all_axes, family=None, tuning=""):
    rng = random.Random(seed)
    while True:
        mesh = {"dp": rng.choice([1, 2, 3, 4, 6]), "tp": rng.choice([1, 2, 4])}
        if all_axes:
            mesh |= {"cp": rng.choice([1, 2, 3]), "pp": rng.choice([2, 3]), "ep": rng.choice([1, 2])}
        zero, micro_batch = seed % 4, rng.choice([1, 2])
        settings = {
            "parallel.zero": zero,
            "parallel.zero_group": rng.choice([None, 1, 2, 3]) if zero else None,
            "parallel.tp_overlap": rng.random() < 0.3,
            "train.micro_batch": micro_batch,
            "train.global_batch": mesh["dp"] * mesh.get("ep", 1) * micro_batch * rng.randint(1, 4),
            "train.recompute": rng.choice(["none", "selective", "full"]),
            "train.offload": "none" if seed % 3 else "activations",
            "model.tied": rng.random() < 0.5,
            "model.kv_heads": rng.choice([1, 2, 4]),
            "model.qk_norm": rng.random() < 0.3,
            "model.qkv_bias": rng.random() < 0.3,
            "data.packing": rng.random() < 0.7,
            "data.seq_len": 24,
        }
        if all_axes:
            settings |= {
                "parallel.schedule": NAMES[seed % len(NAMES)],
                "parallel.context": rng.choice(["ring", "all_gather", "ulysses"]),
                "model.layers": rng.randint(2, 6),
                "model.experts": 4 if mesh["ep"] > 1 or rng.random() < 0.2 else 0,
            }
        settings |= later_settings(random.Random(-seed), settings, mesh)
        if family:
            fixed = "model." if "model.init_from" in family else "model.qk"
            settings = {key: value for key, value in settings.items() if not key.startswith(fixed)} | family
        text = ",".join(f"{axis}={size}" for axis, size in mesh.items())
        try:
            config = small_config(text, " ".join(f"{key}={value}" for key, value in settings.items()) + f" {tuning}")
        except InputError:
            continue
        if 1 < config.mesh.devices <= 32:
            return config


@pytest.mark.slow
def test_the_cpu_compiler_keeps_the_copies_that_zero_3_needs():
    model = "model.layers=2 model.experts=4 model.qk_norm=true model.tied=true data.seq_len=24"
    step = "train.recompute=selective train.micro_batch=1 train.global_batch=4"
    assert_matches(small_config("cp=3", f"{model} {step} parallel.zero=3 parallel.context=all_gather"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_data_and_tensor_layouts(seed):
    assert_matches(draw(seed, all_axes=False))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_all_axes_and_schedules(seed):
    assert_matches(draw(seed, all_axes=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS // 4))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=3)
def test_other_families(family, seed):
    assert_matches(draw(100 + seed, all_axes=True, family={"model.family": family} | FAMILIES[family]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS // 2))
def test_adapters_and_frozen_weights(seed):
    tuning = TUNINGS[(seed + seed // len(NAMES)) % len(TUNINGS)]
    assert_matches(draw(300 + seed, all_axes=True, tuning=tuning))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS // 3))
@pytest.mark.sampled(every=4)
def test_an_objective_of_ones_own(seed):
    assert_objective_matches(draw(400 + seed, all_axes=True, tuning=f"{TILTED} {'' if seed % 2 else TUNINGS[0]}"))


@pytest.mark.slow
def test_all_five_axes_at_once():
    settings = "model.experts=4 model.balance_loss=0.1 model.router_z_loss=0.01 parallel.zero=3 model.tied=true"
    assert_matches(small_config("dp=2,tp=2,cp=2,pp=2,ep=2", settings))
