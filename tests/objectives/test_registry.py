"""Naming an objective in a config, and what is refused before anything compiles."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain import planner
from jaxtrain.config import load_config, read_saved_config
from jaxtrain.engine.running.preparing import prepared_alone
from jaxtrain.errors import InputError
from jaxtrain.experiments.sweep_file import read_sweep
from jaxtrain.objectives import Column, Objective, Section, register, registry
from jaxtrain.objectives.dpo import DPO
from jaxtrain.step.program import StepProgram
from tests.layouts import awkward_batch, reader, small_config
from tests.objectives.own import TILTED, Tilted


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {"tilted": Tilted})


def mine(**members):
    return register(type("Mine", (Objective,), {"name": "mine", "__module__": __name__} | members))


def test_generic_code_names_no_objective():
    package = Path(jaxtrain.__file__).parent
    lines = [
        (str(file.relative_to(package)), line.strip())
        for file in package.rglob("*.py")
        for line in file.read_text().splitlines()
        if re.search(r"(?<![a-z])(dpo|tilted)(?![a-z])", line, re.IGNORECASE)
    ]
    own = {"objectives/dpo.py", "objectives/apo_unpaired.py"}  # These two share a key.
    assert {file for file, _ in lines} == own | {"objectives/objective.py", "settings/training.py"}
    # The table of stored names; and the keys, with their entries in the reference.
    others = [line for file, line in lines if file not in own]
    assert all(line.startswith(("USUAL", "dpo_", '"""')) and "tilted" not in line for line in others)


def test_its_section_is_typed_and_a_saved_one_opens_without_its_code():
    config = load_config(*TILTED.split())
    assert registry.objective_of(config.replace(tilted={"tilt": 2})).options.tilt == 2
    saved = config.model_dump(mode="json")
    assert load_config(saved) == config
    assert load_config(saved, "train.objective=next_token") == load_config()
    del registry._users["tilted"]
    assert read_saved_config(saved).model_dump(mode="json") == saved
    with pytest.raises(InputError, match=r"train\.objective=tilted is not a known .* --import"):
        load_config(saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.objective=dop", "Did you mean dpo"),
        ("tilted.tilt=1", "no effect without train.objective=tilted"),
        (f"{TILTED} tilted.tlt=1", "Did you mean tilted.tilt"),
        (f"{TILTED} tilted.tilt=much", "tilted.tilt=0.5 would work"),
        (f"{TILTED} train.dpo_beta=0.3", "train.dpo_beta has no effect"),
        ("train.objective=dpo train.z_loss=0.1", "train.z_loss=0 would work"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(*settings.split())


def test_replace_cannot_leave_a_section_behind():
    with pytest.raises(InputError, match="load_config"):
        StepProgram(small_config("dp=1", TILTED).replace(train={"objective": "next_token"}))


def test_a_users_objective_wins_over_a_built_in_one_in_either_order():
    own = register(type("Own", (DPO,), {"name": "dpo", "__module__": __name__}))
    register(DPO)
    assert type(registry.objective_of(load_config("train.objective=dpo", "train.dpo_beta=0.3"))) is own


class Listing(Section):
    values: list[int] = [1]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": None}, "needs a name"),
        ({"name": "data", "settings": Listing}, "cannot call its section data"),
        ({"settings": Listing}, "A tuple would work"),
        ({"rows": "triples"}, "'documents' or 'pairs' or .* would work"),
        ({"columns": {"targets": Column()}}, "a name that the rows use"),
        ({"columns": {"flag": Column(bool)}}, "np.float32 or np.int32"),
        ({"columns": {"extra": Column()}}, r"the column extra, here of the shape \(2, 16\)"),
        ({"weigh": lambda _, row, score, total: (score(), {})}, "forwards = 2"),
        ({"weigh": lambda _, row, score, total: row["inputs"]}, "return weights, {}"),
        ({"weigh": lambda _, row, score, total: (1.0, {})}, "one weight for each"),
        ({"weigh": lambda _, row, score, total: (row["inputs"], {"own": row["inputs"].sum()})}, "the whole step"),
        ({"weigh": lambda _, row, score, total: (jax.grad(total)(jnp.ones(16)), {})}, "`total` has no gradient"),
        ({"weigh": lambda _, row, score, total: row["absent"]}, r"(?s)test_registry\.py:.*KeyError"),
        ({"token_loss": lambda _, log_prob, log_z, token: token["inputs"]}, "must give one float"),
        ({"prepare": lambda _, read, model: next(model.score(read))}, "on_policy = True"),
        ({"prepare": lambda _, read, model: model.keep(["a"], lambda: [np.zeros(1)])}, "Call it in begin"),
    ],
)
def test_a_faulty_objective_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        mine(**members)
        config = small_config("dp=1", "train.objective=mine")
        prepared_alone(StepProgram(config), {}, reader(awkward_batch(config)), 8)(0, 2)


@pytest.mark.parametrize("objective", ["dpo", "tilted"])
def test_loss_is_refused_beside_an_objective_that_has_its_own(objective):
    with pytest.raises(InputError, match="Leave one out"):
        StepProgram(small_config("dp=1", f"train.objective={objective}"), loss=lambda log_prob, log_z: -log_prob)


def test_the_planner_counts_its_forward_passes_and_its_command_keeps_its_keys():
    mine(forwards=3)
    plain, tilted, third = (planner.predict(small_config("dp=1", it)) for it in ("", TILTED, "train.objective=mine"))
    assert third.flops - tilted.flops == pytest.approx(tilted.flops - plain.flops)
    assert tilted.flops / plain.flops == pytest.approx(4 / 3, rel=0.05)
    assert "train.objective=tilted" in tilted.command and "tilted.tilt=0.7" in tilted.command


def test_a_sweep_varies_its_keys(tmp_path):
    (tmp_path / "sweep.yaml").write_text("base: {train.objective: tilted}\ngrid: {tilted: {tilt: [0.5, 2]}}")
    _, trials = read_sweep(tmp_path / "sweep.yaml")
    assert [trial.config.tilted.tilt for trial in trials] == [0.5, 2] and trials[0].key != trials[1].key
