"""What a model's own code breaks is refused before a run, and nothing else is."""

import json
import re

import jax.numpy as jnp
import pytest
from flax import nnx

from jaxtrain import plan, planner, train
from jaxtrain.config import load_config, one_rule, resolve
from jaxtrain.engine.verification import compare, verify
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_families, blueprint_of
from jaxtrain.model import MLP, RMSNorm
from jaxtrain.parallel.one_rule.packing_check import check_documents_stay_apart
from jaxtrain.sampling.decodable import check_can_decode
from jaxtrain.step.program import StepProgram
from tests.families import own  # noqa: F401  (It registers them.)
from tests.layouts import answer_of, awkward_batch
from tests.own_models.layers import BREAKS, LINES, Kit, config_of, family, scanned

ONE_ROW = "train.micro_batch=1"
BUILT_IN = [name for name, it in all_families().items() if it.is_built_in]


def layouts_for(name):
    """By what it would break: a mesh, and further settings."""
    experts = {"ep": ("ep=2", ONE_ROW)} if "expert" in name else {}
    return {"rows": ("dp=1", "train.micro_batch=2"), "tp": ("tp=2", ONE_ROW), "cp": ("cp=2", ONE_ROW), **experts}


def refusal(check, *arguments):
    try:
        check(*arguments)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", BREAKS)
def test_exactly_what_a_layer_breaks_is_refused_at_its_line(name):
    config = config_of(name, "dp=2,pp=2", ONE_ROW)
    found = {"everything": refusal(resolve, config)}
    if not found["everything"]:
        found |= {what: refusal(resolve, config_of(name, *layout)) for what, layout in layouts_for(name).items()}
        found["packing"] = refusal(check_documents_stay_apart, config)
        found["decoding"] = refusal(check_can_decode, blueprint_of(config.model), 16)
    messages = {what: message for what, message in found.items() if message}
    assert messages.keys() == BREAKS[name], messages
    for message in messages.values():
        line = int(re.search(r"layers\.py:(\d+)", message)[1])
        assert line in (LINES[name] or [line]) and len(message.splitlines()) <= 6, message
    if not BREAKS[name]:
        resolve(config_of(name, "tp=4,cp=2"))


@pytest.mark.slow
@pytest.mark.sampled(every=30)
@pytest.mark.parametrize("name", [name for name in BREAKS if BREAKS[name] != {"everything"}])
def test_the_refused_layouts_are_those_whose_gradients_would_differ(name, monkeypatch):
    def gradients(mesh, settings):
        config = resolve(config_of(name, mesh, settings))
        return answer_of(StepProgram(config), awkward_batch(config))

    def differs(layout):
        try:
            return not compare("", gradients(*layout), reference).ok
        except InputError:
            return True

    monkeypatch.setattr(one_rule, "check_one_rule", lambda *_: None)
    reference = gradients("dp=1", ONE_ROW)
    wrong = {what for what, layout in layouts_for(name).items() if differs(layout)}
    assert wrong == BREAKS[name] - {"packing", "decoding"}


@pytest.mark.parametrize(
    "settings",
    [
        *(f"model.family={name}" for name in BUILT_IN),
        "model.preset=tiny-moe model.shared_experts=1 model.expert_groups=2 model.qk_norm=true model.qkv_bias=true",
        "model.family=heron model.experts=4",
        "model.family=dense-first model.experts=4 lora.rank=2",
        "model.family=every-option",
    ],
)
def test_every_family_that_keeps_the_rule_may_use_every_axis(settings):
    config = load_config(*settings.split())
    model = config.model
    config = resolve(config.replace(f"dp=2,tp={model.heads},cp=2,pp=2,ep={2 if model.experts else 1}"))
    assert config.micro_batch == 1 or not one_rule.faults_of(config)
    assert not one_rule.fault_across_rows(config)
    check_documents_stay_apart(config)
    check_can_decode(blueprint_of(model), config.data.seq_len)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("fixed_number_of_heads", "Reshape with -1"),
        ("fixed_number_of_heads_of_any_width", "Reshape with -1"),
        ("bare_matmul_out", "never with `@`"),
        ("bare_matmuls", "never with `@`"),
        ("norm_over_all_heads", "`ops.sum_over`"),
        ("gate_and_up_as_halves", "a weight of its own"),
        ("convolution", "a result of `ops.project_in`"),
        ("experts_with_a_residual", "does more after its `project_out`"),
        ("normalises_its_gradient", "hand-written gradient that mixes tokens"),
    ],
)
def test_the_remedy_suits_the_line(name, said):
    assert said in refusal(resolve, config_of(name, "tp=2", ONE_ROW))


@pytest.mark.parametrize(
    ("name", "mesh", "refused", "works"),
    [
        ("depthwise_convolution", "tp=2,cp=2", "cp=2", "--mesh dp=2,tp=2"),
        ("cumulative_sum", "dp=2,tp=2,cp=2", "tp=2 and cp=2", "--mesh dp=4"),
        ("mean_over_rows", "dp=2", "train.micro_batch=2", ONE_ROW),
        ("scan_over_flattened_rows", "cp=2", "cp=2 and train.micro_batch=4", f"--mesh dp=2 {ONE_ROW}"),
    ],
)
def test_the_settings_that_it_names_work(name, mesh, refused, works):
    message = refusal(resolve, config_of(name, mesh))
    assert message.startswith(f"{refused} would change") and message.endswith(f", {works} would work.")
    new_mesh, settings = re.fullmatch(r"(?:--mesh (\S+))? ?(.*)", works).groups()
    resolve(config_of(name, new_mesh or mesh, settings))


def test_a_norm_over_groups_of_heads_may_be_split_between_the_groups_only():
    def grouped(m, x, ops):
        return m.through_mlp(x, ops, lambda up: nnx.softmax(up.reshape(*up.shape[:2], -1, 12)).reshape(up.shape))

    family("grouped", lambda sizes: Kit(sizes, grouped))
    resolve(config_of("grouped", "tp=2"))
    assert refusal(resolve, config_of("grouped", "tp=4")).startswith("tp=4 would change")
    assert {row.config.mesh.tp for row in planner.plan(config_of("grouped"), 4, top=20).rows} == {1, 2}


def test_tp_must_divide_a_key_value_axis_of_another_size():
    family("odd", lambda sizes: Kit(sizes.where(kv_heads=3), lambda m, x, ops: x))
    assert "the 3 entries along layers.kv's axis kv_heads. tp=1 would work" in refusal(
        resolve, config_of("odd", "tp=2")
    )


def test_the_final_norm_keeps_the_rule_too():
    class Centred(RMSNorm):
        def __call__(self, x):
            return super().__call__(x - x.mean(1, keepdims=True))

    family("centred", MLP, final_norm=Centred)
    assert "x - x.mean(1" in refusal(resolve, config_of("centred", "cp=2"))


def test_a_pair_is_two_documents_whatever_the_packing():
    pairs = "train.objective=dpo data.packing=false"
    assert "train.objective=dpo" in refusal(check_documents_stay_apart, config_of("scan_by_token", settings=pairs))
    check_documents_stay_apart(config_of("scan_that_restarts", settings=f"{pairs} data.seq_len=1024"))
    check_documents_stay_apart(config_of("scan_by_token", settings="data.packing=false"))


@pytest.mark.parametrize("restarts", [True, False])
def test_a_recurrence_that_large_weights_would_blow_up_is_still_judged_rightly(restarts):
    def delta_rule(m, x, ops):
        def step(state, token):
            state = jnp.where(restarts & (token[1][:, None] == 0), 0, state)
            state += token[0] * (1 - (token[0] * state).sum(-1, keepdims=True))
            return state, state

        return m.through_mlp(x, ops, lambda up: scanned(step, 0 * up[:, 0], up, ops.positions))

    family("delta", lambda sizes: Kit(sizes, delta_rule))
    assert bool(refusal(check_documents_stay_apart, config_of("delta", settings="data.seq_len=400"))) != restarts


def test_a_plan_leaves_those_layouts_out_and_says_why(capsys):
    long_rows = "data.seq_len=4096 train.global_batch=8"
    free, bound = (
        planner.plan(config_of(it, settings=long_rows), 8, top=50) for it in ("flattened_tokens", "scan_by_token")
    )
    assert any(row.config.mesh.cp > 1 for row in free.rows) and not free.ruled_out
    assert {row.config.mesh.cp for row in bound.rows} == {1} and any(row.config.mesh.tp > 1 for row in bound.rows)
    assert re.search(r"such as cp=2 are left out, since \S+layers\.py:\d+ mixes tokens", str(bound))
    one_row = planner.plan(config_of("mean_over_rows"), 1)
    assert {row.config.micro_batch for row in one_row.rows} == {1} and "train.micro_batch=2" in str(one_row)
    assert plan.main(["model.family=scan_by_token", "--gpus", "2", "--mesh", "cp=2", "--json"]) == 1
    assert "mixes tokens" in " ".join(advice := json.loads(capsys.readouterr().out)["advice"])
    assert "leaving cp to the planner" in advice[-1]


def test_train_refuses_in_a_few_lines_and_writes_nothing(tmp_path, capsys):
    assert train.main(["model.family=fixed_number_of_heads", "--mesh", "tp=2", "--out", str(tmp_path / "run")]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 6 and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_model_that_mixes_rows_is_verified_against_one_row_at_a_time():
    assert verify(resolve(config_of("mean_over_rows", "dp=2", f"{ONE_ROW} data.train=synthetic"))).ok
