"""In from transformers and out again, with transformers as the judge."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from jaxtrain import convert
from jaxtrain.checkpoints.folders import find_checkpoint, list_checkpoints
from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.generate import generate
from jaxtrain.huggingface.hub.model_files import INDEX_FILE, SINGLE_FILE
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import Bench, contents, flip_byte, largest_file, run_train
from tests.huggingface_models import FAMILIES, load_model, save_model, to_ours
from tests.sampled import logits_of, saved_weights

IDS = np.random.default_rng(0).integers(0, 257, (2, 48), dtype=np.int32)
BRIEFLY = ("data.train=synthetic", "data.seq_len=16", "train.global_batch=2", "train.steps=2", "optimizer.lr=0.01")


def their_logits(model):
    with torch.no_grad():
        return model(torch.tensor(IDS, dtype=torch.long)).logits.numpy()


def stored(folder):
    return StoredModel(load_config(f"model.init_from={folder}").model)


def assert_holds(folder, reference):
    found = stored(folder)
    for name, expected in to_ours(dict(reference.named_parameters()), found.model).items():
        np.testing.assert_array_equal(found.read(name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_after_import_and_again_after_training_and_export(tmp_path, family):
    source, run, exported = tmp_path / "source", tmp_path / "run", tmp_path / "exported"
    before = their_logits(save_model(source, family))
    config = resolve(load_config(f"model.init_from={source}"))
    np.testing.assert_allclose(
        logits_of(config.model, import_weights(StepProgram(config)), IDS), before, rtol=0, atol=1e-4
    )

    assert run_train(run, f"model.init_from={source}", *BRIEFLY) == 0
    shutil.rmtree(source)
    assert convert.main([str(run), "--out", str(exported), "--shard-gb", "0.00005"]) == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()) and model.config.model_type == family and (exported / INDEX_FILE).exists()
    after, trained = their_logits(model), saved_weights(find_checkpoint(run, notify=print))
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(logits_of(config.model, trained, IDS), after, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_each_device_of_a_padded_mesh_reads_its_own_part(tmp_path, monkeypatch):
    reference = save_model(tmp_path, "mixtral", num_hidden_layers=3, dtype=torch.bfloat16)
    config = resolve(load_config(f"model.init_from={tmp_path}", "parallel.zero=3", mesh="dp=2,tp=2,pp=2,ep=2"))
    program, sizes, read = StepProgram(config), {}, StoredModel.read

    def measuring(self, name, region):
        values = read(self, name, region)
        sizes[name] = max(sizes.get(name, 0), values.size)
        return values

    monkeypatch.setattr(StoredModel, "read", measuring)
    weights = import_weights(program)
    for name, expected in to_ours(dict(reference.named_parameters()), config.model).items():
        np.testing.assert_array_equal(program.placement.to_portable(name, weights[name]), expected)
    assert sizes["layers.mlp.experts.up"] <= blueprint_of(config.model).weights["layers.mlp.experts.up"].size / 8


def test_other_ways_of_saving_a_model_give_the_same_weights(tmp_path):
    experts = save_model(tmp_path / "half", "qwen3_moe", dtype=torch.float16)
    assert_holds(tmp_path / "half", experts)
    experts.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored(tmp_path / "fused").names.by_tensor
    assert_holds(tmp_path / "fused", experts)
    tied = save_model(tmp_path / "tied", "qwen2")
    tied.model.save_pretrained(tmp_path / "headless")
    assert_holds(tmp_path / "headless", tied)


@pytest.fixture
def rewrite(tmp_path):
    """Saves a tied Llama, and lets a test change its tensors."""
    save_model(tmp_path, max_shard_size="1GB", tie_word_embeddings=True)
    tensors = safetensors.numpy.load_file(tmp_path / SINGLE_FILE)

    def write(changes):
        changed = {name: value for name, value in (tensors | changes).items() if value is not None}
        safetensors.numpy.save_file(changed, tmp_path / SINGLE_FILE)
        return stored(tmp_path)

    return write


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": np.ones(31, np.float32)}, r"model.norm.weight has shape \(31,\)"),
        ({"model.norm.weight": np.ones(32, np.int8)}, "model.norm.weight is I8"),
        ({"model.layers.0.self_attn.o_proj.bias": np.ones(32, np.float32)}, "holds model.layers.0.self_attn.o_proj.b"),
        ({"lm_head.weight": np.ones((257, 32), np.float32)}, "ties the head"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(rewrite, changes, cause):
    with pytest.raises(InputError, match=cause):
        rewrite(changes)


def test_redundant_tensors_of_older_checkpoints_are_accepted(rewrite):
    embed = rewrite({}).read("embed")
    old = {"lm_head.weight": embed, "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    np.testing.assert_array_equal(rewrite(old).read("embed"), embed)
    np.testing.assert_array_equal(rewrite(old | {"model.embed_tokens.weight": None}).read("embed"), embed)


def test_missing_truncated_stray_and_pickled_files_are_named(tmp_path):
    save_model(tmp_path)
    shard = next(tmp_path.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{shard.name} is not a whole safetensors file"):
        stored(tmp_path)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name}, which is missing"):
        stored(tmp_path)
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(InputError, match="outside the model's folder"):
        stored(tmp_path)
    (tmp_path / INDEX_FILE).rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights"):
        stored(tmp_path)


def test_a_resume_knows_its_first_weights_by_content_and_can_do_without_them(tmp_path):
    def bench(name):
        return Bench(f"model.init_from={tmp_path / name}", shape=())

    save_model(tmp_path / "first")
    save_model(tmp_path / "other", seed=1)
    bench("first").save(tmp_path / "run", 1)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert bench("moved").restore(tmp_path / "run")[1].step == 1
    with pytest.raises(InputError, match=r"model\.init_from was .*first and is now .*other, which holds other weights"):
        bench("other").restore(tmp_path / "run")
    shutil.rmtree(tmp_path / "moved")
    alone = Bench(tmp_path / "run/config.yaml", "model.init_from=null", shape=())
    assert alone.restore(tmp_path / "run")[1].step == 1


@pytest.mark.slow
def test_the_tokenizer_template_and_end_tokens_outlive_the_source_and_pass_to_branches(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    source, run, branch, exported = (tmp_path / name for name in ("source", "run", "branch", "exported"))
    save_model(source, bos_token_id=1, eos_token_id=[2, 3])
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "<s>", "</s>", "end", "hi"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{{ bos_token }}{% for message in messages %} {{ message.content }} end{% endfor %}"
    tokenizer.save_pretrained(source)
    parent = Bench(f"model.init_from={source}", shape=())
    parent.save(run, 1)
    shutil.rmtree(source)

    settings = ({"model": parent.config.model.model_dump(exclude={"init_from"})}, f"checkpoint.load={run}")
    with pytest.raises(InputError, match=r"another tokenizer than bytes\. .* a copy of \S+/tokenizer"):
        Bench(*settings, shape=()).save(branch, 1)
    Bench(*settings, f"data.tokenizer={list_checkpoints(run)[0]}/tokenizer", shape=()).save(branch, 1)
    shutil.rmtree(run)

    convert.convert(branch, exported)
    chat = transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template([{"role": "user", "content": "hi"}])
    reply = generate(branch, "hi", chat=True, temperature=100)
    assert chat["input_ids"] == reply["prompt_ids"] == [1, 4, 3]
    assert reply["finished"] and set(reply["ids"]) <= {0, 1, 4}
    assert load_model(exported).generation_config.eos_token_id == [2, 3]


@pytest.fixture
def run(tmp_path):
    Bench().save(tmp_path / "run", 1, 2)
    return tmp_path / "run"


def test_convert_takes_the_latest_checkpoint_or_the_one_named(run, tmp_path, capsys):
    bench = Bench()
    assert convert.main([str(run), "--out", str(tmp_path / "latest")]) == 0
    np.testing.assert_array_equal(stored(tmp_path / "latest").read("head"), bench.state(2).weights["head"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "latest")
    assert tokenizer("né")["input_ids"] == list("né".encode())
    assert load_model(tmp_path / "latest").generation_config.eos_token_id == tokenizer.eos_token_id == 256

    flip_byte(largest_file(list_checkpoints(run)[0]))
    assert convert.main([str(run), "--step", "2", "--out", str(tmp_path / "named")]) == 2
    assert convert.main([str(run), "--out", str(tmp_path / "named")]) == 2
    assert "--step 1 would work" in capsys.readouterr().err
    assert convert.main([str(run), "--step", "1", "--dtype", "bf16", "--out", str(tmp_path / "earlier")]) == 0
    rounded = bench.state(1).weights["head"].astype("bfloat16").astype("float32")
    np.testing.assert_array_equal(stored(tmp_path / "earlier").read("head"), rounded)
    assert not (tmp_path / "named").exists()


def test_convert_overwrites_nothing_and_leaves_nothing_half_written(run, tmp_path, capsys):
    before = contents(run)
    assert convert.main([str(run), "--out", str(run)]) == 2
    assert contents(run) == before

    bench = Bench()
    state = bench.state(3)
    state.weights["head"] = state.weights["head"] * 1e6
    with bench.open(run) as opened:
        opened.save(state, bench.progress(3))
    assert convert.main([str(run), "--dtype", "fp16", "--shard-gb", "1e-6", "--out", str(tmp_path / "out")]) == 2
    assert "lm_head.weight has values beyond the range of fp16" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
