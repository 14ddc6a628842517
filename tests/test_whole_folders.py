"""Each file and setting of a folder that transformers or PEFT would act on is acted on, or refused."""

import json
import shutil

import numpy as np
import pytest
import torch

from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.data import Sources, load_tokenizer
from jaxtrain.engine.running.settling import settle_new_run
from jaxtrain.errors import InputError
from jaxtrain.evaluate import evaluate
from jaxtrain.generate import generate
from jaxtrain.huggingface.weights.adapters import read_adapters
from jaxtrain.huggingface.weights.origin import describe_origin
from jaxtrain.huggingface.weights.stored_model import StoredModel
from tests.data import templates
from tests.data.helpers import chat, write_byte_tokenizer, write_rows
from tests.engine.saved_runs import Bench, write_documents
from tests.families.published import assert_logits_match, stored_weights
from tests.families.test_adapters import EXPERTS, saved_by_peft
from tests.huggingface_models import load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")


def edit(file, **keys):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | keys))


def assert_same_text(folder, theirs, **options):
    made = generate(folder, "the cat", **options)
    limit = {"max_new_tokens": options["max_tokens"]} if "max_tokens" in options else {}
    expected = theirs.generate(torch.tensor([made["prompt_ids"]]), **limit)[0].tolist()
    assert made["prompt_ids"] + made["ids"] + [256] * made["finished"] == expected
    return made["ids"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_model(folder / "base", max_shard_size="1GB")
    write_byte_tokenizer(folder / "base", templates.PLAIN)
    saved_by_peft(load_model(folder / "base"), folder / "adapter", target_modules=["q_proj", "down_proj"])
    return folder


@pytest.fixture
def base(saved, tmp_path):
    return shutil.copytree(saved / "base", tmp_path / "base")


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved / "adapter", tmp_path / "adapter")


@pytest.mark.slow
def test_an_adapter_beside_the_weights_or_alone_gives_the_loss_and_text_of_transformers(base, adapter, tmp_path):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    documents = [torch.tensor([ids]) for ids in write_documents(tmp_path / "a.jsonl", 5)]
    theirs = load_model(base)
    total = sum(theirs(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    result = evaluate(base, f"data.eval={tmp_path}/a.jsonl", "data.seq_len=16", mesh="dp=1")
    assert result["loss"] * result["tokens"] == pytest.approx(total, rel=1e-5)
    assert assert_same_text(base, theirs, max_tokens=8) == assert_same_text(adapter, load_model(adapter), max_tokens=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"target_modules": "all-linear", "exclude_modules": r".*layers\.1\..*"}),
        ("llama", {"target_modules": ["up_proj"], "layers_to_transform": [1], "use_rslora": True}),
        ("mixtral", {"target_modules": ["k_proj"], **EXPERTS}),
        ("gpt_oss", {"target_modules": ["o_proj"], **EXPERTS}),
    ],
)
@pytest.mark.sampled(every=2)
def test_any_region_has_the_adapter_merged_in(tmp_path, kind, settings):
    theirs = saved_by_peft(save_model(tmp_path, kind), tmp_path, **settings)
    model = load_config(f"model.init_from={tmp_path}", "data.seq_len=24").model
    assert_logits_match(theirs, model, whole := stored_weights(model))
    stored = StoredModel(model)
    for name, values in whole.items():
        region = tuple(slice(size // 2, size - size // 4) for size in values.shape)
        np.testing.assert_allclose(stored.read(name, region), values[region], atol=1e-6)


def test_an_adapter_that_goes_on_training_is_not_merged_too(saved, base, adapter):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    name = "layers.attention.q"
    plain = StoredModel(load_config(f"model.init_from={saved}/base").model).read(name)
    model = load_config(f"model.init_from={base}").model
    assert np.array_equal(StoredModel(model, str(base)).read(name), plain)
    assert not np.allclose(StoredModel(model).read(name), plain)
    assert describe_origin(model)["is_base"] is False


def check(base, adapter):
    config = load_config(f"model.init_from={base}", f"lora.init_from={adapter}")
    describe_origin(config.model, adapters=config.lora.init_from)
    read_adapters(config)


@pytest.mark.parametrize("named", ["a copy", "a copy on the Hub", "none"])
def test_an_adapter_is_accepted_for_the_model_that_it_names(base, adapter, named):
    if named != "a copy":
        edit(adapter / "adapter_config.json", base_model_name_or_path=None if named == "none" else "someone/Base")
    check(base, adapter)
    assert load_config(f"model.init_from={base}", f"lora.init_from={adapter}").lora.rank == 2


@pytest.mark.parametrize("named", ["a folder", "someone/other", "/gone/other"])
def test_an_adapter_for_another_model_is_refused_and_the_advice_works(base, adapter, named):
    save_model(base, seed=1, max_shard_size="1GB")
    if named != "a folder":
        edit(adapter / "adapter_config.json", base_model_name_or_path=named)
    with pytest.raises(InputError, match=r'was trained on .* set "base_model_name_or_path": null'):
        check(base, adapter)
    edit(adapter / "adapter_config.json", base_model_name_or_path=None)
    check(base, adapter)


def test_an_export_knows_its_base_by_the_weights(base, tmp_path):
    Bench(f"model.init_from={base}", "lora.rank=2", shape=()).save(tmp_path / "run", 1)
    convert(tmp_path / "run", tmp_path / "out", adapter=True)
    check(base.rename(tmp_path / "renamed"), tmp_path / "out")
    with pytest.raises(InputError, match=r"holds only an adapter, for .*base, which cannot be read"):
        generate(tmp_path / "out", "a")
    save_model(base, seed=1)
    with pytest.raises(InputError, match="whose weights were not those"):
        check(base, tmp_path / "out")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_modules": ["q_proj"]}, r"does not target layers\.0\.mlp\.down_proj"),
        ({"layers_to_transform": [0]}, r"does not target layers\.1\."),
        ({"exclude_modules": ".*q_proj"}, r"does not target layers\.0\.self_attn\.q_proj"),
        ({"use_next_years_method": True}, "it has use_next_years_method=true"),
        ({"revision": "v2"}, 'names the revision "v2"'),
        ({"base_model_name_or_path": None}, "names no model"),
    ],
)
def test_an_adapters_settings_that_would_give_another_model_are_refused(adapter, keys, message):
    edit(adapter / "adapter_config.json", **keys)
    with pytest.raises(InputError, match=message):
        generate(adapter, "a")


def test_an_adapters_own_template_is_not_passed_over(base, adapter, tmp_path):
    write_byte_tokenizer(adapter, templates.REASONS)
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])

    def settled(*more):
        config = load_config(f"model.init_from={base}", f"lora.init_from={adapter}", f"data.train={rows}", *more)
        return settle_new_run(config, Sources(config), print)

    with pytest.raises(InputError, match=f"another chat template .* data.tokenizer={adapter} would work"):
        settled()
    assert settled(f"data.tokenizer={adapter}").data.tokenizer == str(adapter)


def test_the_weights_file_that_the_config_names_is_the_one_read(base, tmp_path):
    save_model(tmp_path / "other", seed=1, max_shard_size="1GB")
    shutil.copy(tmp_path / "other/model.safetensors", base / "chosen.safetensors")
    edit(base / "config.json", transformers_weights="chosen.safetensors")
    embedding = StoredModel(load_config(f"model.init_from={base}").model).read("embed")
    np.testing.assert_array_equal(embedding, load_model(base).model.embed_tokens.weight.detach())


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("config.json", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("config.json", {"configuration_files": ["config.4.0.0.json"]}),
        ("config.json", {"transformers_weights": "../other.safetensors"}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}),
        ("generation_config.json", {"num_beams": 4}),
        ("generation_config.json", {"stop_strings": ["."]}),
        ("generation_config.json", {"typical_p": 0.5, "do_sample": True}),
        ("generation_config.json", {"top_p": 7}),
        ("generation_config.json", {"max_length": 1}),
    ],
)
def test_a_models_settings_that_are_not_implemented_are_named(base, file, keys):
    edit(base / file, **keys)
    with pytest.raises(InputError, match=f"{next(iter(keys))}|outside the model's folder"):
        generate(base, "a")


@pytest.mark.slow
def test_generate_follows_the_folders_settings(base):
    plain = assert_same_text(base, load_model(base), max_tokens=30)
    file = base / "generation_config.json"
    for keys in ({"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": plain[:2]}):
        file.write_text(json.dumps(keys | {"eos_token_id": 256, "max_new_tokens": 30}))
        assert assert_same_text(base, load_model(base)) != plain
    file.write_text(json.dumps({"do_sample": True, "temperature": 5.0, "max_length": 37}))
    assert generate(base, "the cat")["ids"] != plain == generate(base, "the cat", temperature=0)["ids"]
    file.unlink()
    edit(base / "config.json", repetition_penalty=1.8)
    assert assert_same_text(base, load_model(base), max_tokens=30) != plain


@pytest.mark.slow
def test_a_longrope_model_changes_its_factors_where_transformers_does(tmp_path):
    theirs = save_model(tmp_path, "phi3", original_max_position_embeddings=12, sliding_window=None)
    load_tokenizer("bytes").save(tmp_path)
    made = generate(tmp_path, "the cat", max_tokens=14)
    ids = made["prompt_ids"]
    for _ in range(14):
        ids = [*ids, theirs(torch.tensor([ids])).logits[0, -1].argmax().item()]
    assert made["prompt_ids"] + made["ids"] == ids
