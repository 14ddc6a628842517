"""An export has its source's tokenizer files and settings, wherever they still give the trained ids."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.data import load_tokenizer
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.weights.stored_model import StoredModel
from tests.data import templates
from tests.data.helpers import chat, write_byte_tokenizer, write_rows, write_tokenizer
from tests.data.sentencepiece_model import write_sentencepiece
from tests.engine.saved_runs import Bench
from tests.huggingface_models import save_model
from tests.sampled import logits_of, saved_weights

TEXTS = ["the  12 cats", " a naïve dog,\n\n  東京 🙂", "<s>the</s>a cat", "e\u0301 it's 2024"]
MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors")
SETTINGS = "tokenizer_config.json"
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
SMOLLM2_FILES = ("tokenizer.json", SETTINGS, "special_tokens_map.json", "vocab.json", "merges.txt")


def tiny_model(folder, kind="llama", vocab=320, **changes):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "max_shard_size": "1GB"}
    save_model(folder, kind, vocab_size=vocab, eos_token_id=2, **shape | changes)
    return folder


def tokenizer_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in MODEL_FILES)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def exported(source, *settings):
    """The source has gone by the time of the export, which must give the trained ids in transformers too."""
    out, before = source.parent / "out", tokenizer_files(source)
    bench = Bench(f"model.init_from={source}", *settings, shape=())
    bench.save(source.parent / "run", 1)
    trained = [bench.data.tokenizer.encode(text) for text in TEXTS]
    shutil.rmtree(source)
    convert(source.parent / "run", out)
    theirs, again = transformers.AutoTokenizer.from_pretrained(out), load_tokenizer(out)
    assert [again.encode(text) for text in TEXTS] == trained
    for text, ids in zip(TEXTS, trained, strict=True):
        assert theirs.encode(text) == (again.start_ids + ids if text.startswith(again.bos_token or "\0") else ids)
    return before, tokenizer_files(out)


def differences(before, after):
    """The files that differ, and the new values of the settings that do."""
    old, new = (json.loads(files[SETTINGS]) for files in (before, after))
    names = {name for name in before | after if before.get(name) != after.get(name)}
    return names, {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


@pytest.mark.parametrize("style", ["mistral", "gemma"])
def test_a_sentencepiece_tokenizer_comes_out_as_it_went_in(tmp_path, style):
    source = write_sentencepiece(tiny_model(tmp_path / "source"), style, templates.PLAIN)
    generation = json.loads((source / "generation_config.json").read_text())
    before, after = exported(source, f"data.train={write_rows(tmp_path / 'a.jsonl', [{'text': 'the cat'}])}")
    assert after == before and "tokenizer.model" in after
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == generation


@pytest.mark.slow
def test_smollm2s_files_come_out_as_they_went_in_but_for_a_class_that_cuts_digits_otherwise(tmp_path):
    source = tiny_model(tmp_path / "source", vocab=49152)
    try:
        for name in SMOLLM2_FILES:
            shutil.copy(huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), source)
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be downloaded: {error}")
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "cat")}])
    assert transformers.GPT2Tokenizer.from_pretrained(source).encode(TEXTS[0]) != load_tokenizer(source).encode(
        TEXTS[0]
    )
    names, settings = differences(*exported(source, f"data.train={rows}", "data.seq_len=64"))
    assert (names, settings) == ({SETTINGS}, GENERIC)


def test_a_class_that_would_give_other_ids_is_replaced(tmp_path):
    source = write_sentencepiece(tiny_model(tmp_path / "source"), "llama 2")
    assert transformers.AutoTokenizer.from_pretrained(source).encode(TEXTS[1]) != load_tokenizer(source).encode(
        TEXTS[1]
    )
    assert differences(*exported(source)) == ({SETTINGS}, GENERIC)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_class_that_gives_the_same_ids_stays(tmp_path, name):
    learnt = json.loads(Path(write_tokenizer(tmp_path / "learnt"), "tokenizer.json").read_text())["model"]
    roles = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "</s>") | {"bos_token": None}
    source = tiny_model(tmp_path / "source", "qwen2" if name == "Qwen2Tokenizer" else "llama")
    getattr(transformers, name)(learnt["vocab"], list(map(tuple, learnt["merges"])), **roles).save_pretrained(source)
    before, after = exported(source)
    assert after == before and json.loads(after[SETTINGS])["tokenizer_class"] == name
    assert (transformers.AutoConfig.from_pretrained(tmp_path / "out").model_type == "qwen2") == ("Qwen2" in name)


@pytest.mark.parametrize(
    ("write", "changes", "becomes"),
    [
        (write_tokenizer, {"sliding_window": 3}, "llama"),
        (write_byte_tokenizer, {}, "llama"),
        (write_tokenizer, {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}, "qwen2_moe"),
        (write_tokenizer, {"hidden_size": 10, "head_dim": 4}, "qwen2_moe"),
    ],
)
def test_a_qwen2_model_with_another_tokenizer_gets_a_type_that_reads_it(tmp_path, write, changes, becomes):
    out, ids = tmp_path / "out", np.arange(9, dtype=np.int32)[None]
    exported(write(tiny_model(tmp_path / "source", "qwen2", **changes)))
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == load_tokenizer(out).vocab_size
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert theirs.config.model_type == becomes and not any(report.values())
    logits = theirs(torch.tensor(ids, dtype=torch.long)).logits.detach()
    checkpoint, again = find_checkpoint(tmp_path / "run", notify=print), load_config(f"model.init_from={out}").model
    imported = {name: StoredModel(again).read(name) for name in blueprint_of(again).weights}
    for model, weights in ((checkpoint.config.model, saved_weights(checkpoint)), (again, imported)):
        np.testing.assert_allclose(logits_of(model, weights, ids), logits, rtol=0, atol=1e-4)


def test_no_export_asks_for_remote_code_though_its_source_did(tmp_path):
    source = write_tokenizer(tiny_model(tmp_path / "source", "qwen2"))
    for name in (SETTINGS, "config.json", "generation_config.json"):
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | {"trust_remote_code": True}))
    exported(source)
    assert not [path for path in (tmp_path / "out").iterdir() if b"remote_code" in path.read_bytes()]


def test_another_template_replaces_every_form_of_the_old_one(tmp_path):
    source = write_sentencepiece(tiny_model(tmp_path / "source"), template=templates.PLAIN)
    for name in ("chat_template.json", "tekken.json"):
        (source / name).write_text("{}")
    (template := tmp_path / "new.jinja").write_text(templates.REASONS)
    names, settings = differences(*exported(source, f"data.chat_template={template}"))
    assert names == {SETTINGS, "chat_template.jinja", "chat_template.json", "tekken.json"}
    assert settings == {"chat_template": templates.REASONS}


def test_a_switch_that_transformers_ignores_is_written_into_the_definition(tmp_path):
    source = write_sentencepiece(tiny_model(tmp_path / "source"))
    (source / SETTINGS).write_text(
        (source / SETTINGS).read_text().replace('"add_bos_token": true', '"add_bos_token": false')
    )
    assert differences(*exported(source)) == ({"tokenizer.json"}, {})


@pytest.mark.parametrize("is_related", [True, False])
def test_the_models_other_forms_stay_with_a_tokenizer_that_only_adds_tokens(tmp_path, is_related):
    source, named = write_sentencepiece(tiny_model(tmp_path / "source")), tmp_path / "named"
    if is_related:
        (write_sentencepiece(named) / "tokenizer.model").unlink()
        grown = tokenizers.Tokenizer.from_file(str(named / "tokenizer.json"))
        grown.add_special_tokens(["<|new|>"])
        grown.save(str(named / "tokenizer.json"))
    else:
        write_tokenizer(named)
    before, after = exported(source, f"data.tokenizer={named}")
    assert after.get("tokenizer.model") == (before["tokenizer.model"] if is_related else None)
    assert ("<|new|>" in after[SETTINGS].decode()) == is_related


def test_a_chat_variants_end_token_becomes_a_stop(tmp_path):
    source = write_tokenizer(tiny_model(tmp_path / "source"))
    variant = write_tokenizer(tmp_path / "variant", templates.PLAIN)
    (variant / SETTINGS).write_text(json.dumps({"eos_token": "<|end|>", "chat_template": templates.PLAIN}))
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "cat")}])
    Bench(f"model.init_from={source}", f"data.tokenizer={variant}", f"data.train={rows}", shape=()).save(
        tmp_path / "run", 1
    )
    convert(tmp_path / "run", tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 3]
