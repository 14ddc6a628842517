"""`model.like`: a published architecture, trained from scratch at any size."""

import json
import shlex
import shutil

import pytest
import transformers

from jaxtrain import planner
from jaxtrain.config import load_config, resolve, to_yaml
from jaxtrain.convert import convert
from jaxtrain.engine.explanation import explain
from jaxtrain.engine.loop import train
from jaxtrain.engine.verification import verify
from jaxtrain.errors import InputError
from jaxtrain.generate import generate
from jaxtrain.huggingface.architectures import config_json, model_type_of, notes_on_export
from tests.huggingface_models import FAMILIES, NEWER, SHAPE
from tests.training import column

NAMES = {"init_from", "like", "export_as"}
WITH_ROUTING_BIAS = {"deepseek_v3", "glm4_moe", "glm4_moe_lite", "kimi_linear", "nemotron_h", "minimax_m2"}
S, F = "sliding_attention", "full_attention"


def like(folder, kind, **changes):
    """A folder with no weights."""
    folder.mkdir(exist_ok=True)
    keys = {"model_type": kind} | SHAPE | (FAMILIES | NEWER)[kind] | changes
    (folder / "config.json").write_text(json.dumps(keys))
    return f"model.like={folder}"


@pytest.mark.parametrize("kind", FAMILIES | NEWER)
def test_it_is_the_imported_architecture_and_is_exported_as_its_type(tmp_path, kind):
    model, imported = load_config(like(tmp_path, kind)).model, load_config(f"model.init_from={tmp_path}").model
    steered = {"balance_bias_rate": 1e-3} if kind in WITH_ROUTING_BIAS else {}
    assert model.model_dump(exclude=NAMES) == imported.model_dump(exclude=NAMES) | steered
    assert config_json(model, 256)["model_type"] == kind


def test_a_type_is_kept_where_a_plainer_one_would_do_and_left_where_it_must(tmp_path):
    assert model_type_of(load_config(like(tmp_path, "mistral", sliding_window=None)).model).name == "mistral"
    model = load_config(like(tmp_path, "llama"), "model.sliding_window=8").model
    assert next(notes_on_export(model, model_type_of(model))).startswith(
        "The type llama cannot hold model.sliding_window=8"
    )
    assert model_type_of(model).name == "mistral"


@pytest.mark.parametrize(
    ("kinds", "layers", "expected"),
    [([S, S, F] * 2, 4, (2,)), ([S, S, F] * 2 + [S], 10, (2, 5, 8)), ([F] + [S] * 5, 9, (0,)), ([S, F, F], 2, (1,))],
)
def test_a_list_of_layers_follows_their_number(tmp_path, kinds, layers, expected):
    source = like(tmp_path, "ministral", layer_types=kinds, num_hidden_layers=len(kinds))
    assert load_config(source, f"model.layers={layers}").model.global_layers == expected


def test_a_list_with_no_pattern_must_be_given(tmp_path):
    source = like(tmp_path, "ministral", layer_types=[S, F, F, S, S, S, F, S], num_hidden_layers=8)
    with pytest.raises(InputError, match=r"no pattern to repeat\. Give model\.global_layers too"):
        load_config(source, "model.layers=12")
    assert load_config(source, "model.layers=12", "model.global_layers=[11]").model.global_layers == (11,)


def test_widths_follow_only_where_the_source_ties_them(tmp_path):
    def sizes(source):
        model = load_config(source, "model.hidden=96", "model.heads=8").model
        return model.head_dim, model.kv_heads

    assert sizes(like(tmp_path, "llama", num_key_value_heads=4)) == (12, 8)
    assert sizes(like(tmp_path, "qwen3", quantization_config={"quant_method": "awq"})) == (16, 2)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("model.preset=tiny", "model.like sets the whole architecture, so model.preset cannot"),
        ("model.init_from=other", "so model.init_from cannot"),
        ("model.family=gemma", "is of model.family=llama, not gemma"),
        ("model.export_as=gemma2", "model.export_as=llama would work"),
        ("model.layers=many", "model.layers"),
        ("model.like=./gone", "model.like=./gone: no such folder"),
    ],
)
def test_what_contradicts_it_is_refused(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        load_config(like(tmp_path, "llama"), more)


def test_a_plans_command_gives_the_same_model_in_bf16(tmp_path):
    config = load_config(like(tmp_path, "llama"), "model.hidden=64", "model.head_dim=8", "data.seq_len=64")
    best = planner.predict(config.replace(mesh="dp=2"), "h100")
    again = load_config(*(word for word in shlex.split(best.command) if word.startswith("model.")))
    assert again.model == config.model and again.for_platform("gpu").train.precision == "bf16"


def test_a_saved_config_outlives_the_source(tmp_path):
    config = load_config(like(tmp_path / "source", "gemma3_text"), "model.layers=2")
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    shutil.rmtree(tmp_path / "source")
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.slow
def test_every_command_takes_it(tmp_path):
    source, run = like(tmp_path / "source", "ministral"), tmp_path / "run"
    sizes = "model.layers=1 model.hidden=12 data.train=synthetic data.seq_len=8 train.global_batch=2 train.steps=1"
    config = resolve(load_config(source, *sizes.split(), mesh="dp=1"))
    assert "source" in str(explain(config)) and verify(config).ok
    train(config, run, quiet=True)
    shutil.rmtree(tmp_path / "source")
    assert train(load_config(run / "config.yaml", "train.steps=2"), run, quiet=True).steps_run == 1
    assert column(run, "loss")[0] == pytest.approx(5.55, abs=0.1)  # ln 257: no weights were read.
    assert len(generate(run, "a", max_tokens=2, temperature=0)["prompt_ids"]) == 1
    convert(run, tmp_path / "out")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert (theirs.config.model_type, theirs.config.hidden_size) == ("ministral", 12) and not any(report.values())
