"""Multi-token prediction against plain PyTorch, and its way in and out of the publishers' files."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from jaxtrain import convert
from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.verification import Answer, answer, compare
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of, find_family
from jaxtrain.generate import generate
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.huggingface.weights.tensor_names import TensorNames
from jaxtrain.model.adapted import A
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import Bench, run_train
from tests.families.predicting import Predicting
from tests.families.published import save_changed_weights
from tests.families.test_published import EVERYTHING, LAYOUTS
from tests.huggingface_models import gradients_of, save_model
from tests.layouts import awkward_batch, reader
from tests.training import column

COUNTS = {"deepseek_v3": 2, "glm4_moe": 1, "glm4_moe_lite": 1, "qwen3_5_text": 1, "qwen3_5_moe_text": 1}
COUNTS |= {"qwen3_next": 1, "nemotron_h": 1}
MESHES = {name: it for name, it in LAYOUTS.items() if "tp=6" not in it[0]}
MESHES["ends"] = "pp=2,tp=2", "parallel.tables=ends parallel.schedule=interleaved train.micro_batch=2"
MESHES["unrolled"] = "dp=2", "train.unroll=true parallel.zero=1"
USUAL = [("deepseek_v3", "five axes"), ("qwen3_5_text", "one device")]
BRIEFLY = "data.train=synthetic", "data.seq_len=16", "train.global_batch=2", "train.steps=2", "optimizer.lr=0.01"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, Predicting(folder, kind, COUNTS[kind])

    return save


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def their_answer(reference, model, batch):
    reference.zero_grad()
    loss, *further = reference.losses(batch)
    (loss + model.mtp_weight * sum(further) / len(further)).backward()
    gradients = gradients_of(reference.model, model.without_predictors)
    theirs = reference.tensors(lambda it: torch.zeros_like(it) if it.grad is None else it.grad)
    theirs = {name: it.numpy() for name, it in theirs.items()}
    kind = next(it for it in find_family(model.family).model_types if it.name == reference.config.model_type)
    names = TensorNames.published(model, kind)
    gradients |= {name: names.read(name, theirs) for name in names.blueprint.weights if name not in gradients}
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), torch.inf).item()
    return Answer(loss.item(), norm, gradients), sum(further).item() / len(further)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [(k, n) for k in COUNTS for n in MESHES] if EVERYTHING else USUAL)
def test_losses_and_gradients_match(saved, kind, layout):
    (folder, reference), (mesh, settings) = saved(kind), MESHES[layout]
    if not any(".experts." in name for name in reference.state_dict()):
        mesh = mesh.replace(",ep=2", "").replace("ep=2", "dp=2")
    run = f"model.init_from={folder} model.balance_loss=0 model.mtp_weight=0.7 data.seq_len=24 train.global_batch=4"
    config = resolve(load_config(*run.split(), *settings.split(), mesh=mesh))
    assert config.model.mtp_layers == COUNTS[kind]
    program, batch = StepProgram(config), awkward_batch(config)
    weights, (expected, mtp_loss) = import_weights(program), their_answer(reference, config.model, batch)
    verification = compare(mesh, answer(program, weights, reader(batch), 4), expected)
    assert verification.ok, str(verification)
    logged = program.gradients(weights, program.place_batch(reader(batch), 4))[1]["means"]
    assert float(logged["mtp_loss"]) == pytest.approx(mtp_loss, abs=1e-5)


@pytest.mark.slow
def test_a_tokens_weight_goes_with_it_to_every_depth(saved):
    folder, reference = saved("glm4_moe")
    run = f"model.init_from={folder} model.balance_loss=0 data.seq_len=24 train.global_batch=4"
    config = resolve(load_config(*run.split(), mesh="cp=2"))
    batch = awkward_batch(config) | {"token_weights": np.random.default_rng(0).integers(-2, 4, (4, 24)) / 2}
    program = StepProgram(config, weighted=True)
    found = answer(program, import_weights(program), reader(batch), 4)
    unweighted = reference.losses(awkward_batch(config))[0].item()  # It is what `loss` logs.
    expected = dataclasses.replace(their_answer(reference, config.model, batch)[0], loss=unweighted)
    verification = compare("cp=2", found, expected)
    assert verification.ok, str(verification)


@pytest.mark.parametrize("kind", COUNTS)
@pytest.mark.sampled(every=3)
def test_an_export_has_the_publishers_tensors(saved, tmp_path, kind):
    (source, reference), out = saved(kind), tmp_path / "out"
    save_changed_weights(source, tmp_path / "run")
    assert convert.main([str(tmp_path / "run"), "--out", str(out), "--dtype", "fp32"]) == 0
    before, after = (
        {name: it for name, it in tensors_in(folder).items() if name.startswith(tuple(reference.starts))}
        for folder in (source, out)
    )
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        np.testing.assert_allclose(after[name], 1.1 * tensor, rtol=1e-6, err_msg=name)
    assert load_config(f"model.init_from={out}").model.mtp_layers == COUNTS[kind]


@pytest.mark.slow
def test_at_weight_zero_they_do_not_run_and_come_out_unchanged(saved, tmp_path):
    (source, _), run, out = saved("glm4_moe"), tmp_path / "run", tmp_path / "out"
    given = f"model.init_from={source}", *BRIEFLY
    carried, without = (
        StepProgram(resolve(load_config(*given, key, mesh="dp=1"))).trace_step().lower().as_text().count("dot_general")
        for key in ("model.mtp_weight=0", "model.mtp_layers=0")
    )
    assert carried == without
    assert run_train(run, *given, "model.mtp_weight=0", "--mesh", "dp=2,pp=2") == 0
    assert convert.main([str(run), "--out", str(out), "--dtype", "fp32"]) == 0
    before, after, layers = tensors_in(source), tensors_in(out), load_config(*given).model.layers
    for name in (it for it in before if it.startswith(f"model.layers.{layers}.")):
        is_table = "embed_tokens" in name or "shared_head.head" in name
        assert np.array_equal(before[name], after[name]) != is_table, name
    assert np.array_equal(after[f"model.layers.{layers}.embed_tokens.weight"], after["model.embed_tokens.weight"])


@pytest.mark.slow
def test_adapters_train_them_and_peft_gets_the_others(saved, tmp_path, capsys):
    (source, _), run = saved("qwen3_5_text"), tmp_path / "run"
    assert run_train(run, f"model.init_from={source}", *BRIEFLY, "lora.rank=2") == 0
    assert all(loss > 0 for loss in column(run, "mtp_loss"))
    assert convert.main([str(run), "--out", str(tmp_path / "merged"), "--dtype", "fp32"]) == 0
    assert not np.array_equal(*(tensors_in(it)["mtp.fc.weight"] for it in (source, tmp_path / "merged")))
    assert convert.main([str(run), "--out", str(tmp_path / "peft"), "--adapter"]) == 0
    assert "PEFT has no multi-token prediction" in capsys.readouterr().err
    assert "mtp" not in "".join(json.loads((tmp_path / "peft/adapter_config.json").read_text())["target_modules"])
    again = resolve(load_config(f"model.init_from={source}", f"lora.init_from={tmp_path}/peft", *BRIEFLY, mesh="dp=1"))
    assert np.asarray(import_weights(StepProgram(again))["mtp.attention.q" + A]).any()
    assert generate(run, "A", max_tokens=2, temperature=0)["prompt_ids"]


def test_an_import_takes_the_layers_that_the_folder_has(saved, tmp_path):
    source, _ = saved("deepseek_v3")
    model = load_config(f"model.init_from={source}").model
    assert (model.mtp_layers, model.mtp_weight) == (2, 0.1)
    fewer = StoredModel(load_config(f"model.init_from={source}", "model.mtp_layers=1").model)
    assert f"multi-token prediction (tensors model.layers.{model.layers + 1}.*" in fewer.notices[0]
    assert fewer.fingerprint() == StoredModel(model.without_predictors).fingerprint()
    save_model(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    assert load_config(f"model.init_from={tmp_path}").model.mtp_layers == 0
    with pytest.raises(InputError, match="mtp_layers=1 is more than the 0"):
        load_config(f"model.init_from={tmp_path}", "model.mtp_layers=1")


def test_preferences_leave_them_alone(saved):
    given = f"model.init_from={saved('deepseek_v3')[0]}", "train.objective=dpo"
    assert blueprint_of(load_config(*given).model).carried
    with pytest.raises(InputError, match=r"model\.mtp_weight=0 would work"):
        load_config(*given, "model.mtp_weight=0.3")


@pytest.mark.parametrize(
    ("settings", "message"),
    [("model.mtp_weight=0.3", "no effect"), ("model.preset=tiny-gemma4 model.mtp_layers=1", "pass on several")],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(load_config(*settings.split(), mesh="dp=1"))


def test_a_type_that_has_none_is_exported_without_them(tmp_path, capsys):
    bench = Bench("model.mtp_layers=1")
    with bench.open(tmp_path / "run") as opened:
        opened.save(bench.program.init_state(), bench.progress(1))
    assert convert.main([str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    assert "holds 0 of model.mtp_layers=1" in capsys.readouterr().err
    assert StoredModel(load_config(f"model.init_from={tmp_path}/out").model).notices == []
