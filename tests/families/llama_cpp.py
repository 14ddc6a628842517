"""llama.cpp converts an export, and tokenises with it as with its source. `make test-llama-cpp` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
import transformers

from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from tests.data import templates
from tests.data.helpers import chat, prose, write_rows
from tests.engine.test_exported_tokenizers import SMOLLM2_FILES
from tests.huggingface_models import save_model

PROGRAMS = Path(os.environ.get("LLAMA_CPP") or ".", "bin")
TEXTS = ["the cat runs quickly,", "a naïve  dog\n\n東京 🙂 it's 2024", " of  12 cats", prose(60, seed=3)]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def ids_in_llama_cpp(folder, out):
    run(sys.executable, PROGRAMS / "convert_hf_to_gguf.py", folder, "--outfile", out, "--outtype", "f16")
    return [
        json.loads(run(PROGRAMS / "llama-tokenize", "-m", out, "-p", text, "--ids", "--log-disable")) for text in TEXTS
    ]


def smollm2(folder):
    for name in ("config.json", "generation_config.json", "model.safetensors", *SMOLLM2_FILES):
        (folder / name).symlink_to(huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))


def with_sentencepiece(folder, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(3000).splitlines()),
        model_prefix=folder / "tokenizer",
        **{"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "normalization_rule_name": "identity"},
        **{"add_dummy_prefix": kind == "mistral", "remove_extra_whitespaces": False, "minloglevel": 2},
    )
    (folder / "tokenizer.vocab").unlink()
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    if kind == "mistral":
        tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, **roles)
    else:
        tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, **roles, pad_token="</s>", mask_token="<unk>")
    tokenizer.chat_template = templates.PLAIN.replace("<|end|>", "</s>")
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "query_pre_attn_scalar": 8}
    shape |= {"tie_word_embeddings": True, "layer_types": None}
    save_model(folder, kind, vocab_size=320, bos_token_id=1, eos_token_id=2, **shape if kind == "gemma2" else {})


@pytest.mark.parametrize("kind", ["smollm2", "mistral", "gemma2"])
def test_llama_cpp_converts_an_export_and_tokenises_as_with_its_source(tmp_path, kind):
    (source := tmp_path / "source").mkdir()
    smollm2(source) if kind == "smollm2" else with_sentencepiece(source, kind)
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat("a cat", "the dog")}])
    settings = (
        f"model.init_from={source} data.train={rows} data.seq_len=64 lora.rank=2 train.global_batch=1 train.steps=1"
    )
    train(load_config(*settings.split()), tmp_path / "run", quiet=True)
    convert(tmp_path / "run", tmp_path / "out")
    found = ids_in_llama_cpp(tmp_path / "out", tmp_path / "out.gguf")
    assert found == ids_in_llama_cpp(source, tmp_path / "source.gguf")
    if kind == "gemma2":
        (tmp_path / "out/tokenizer.model").unlink()
        with pytest.raises(AssertionError, match=r"tokenizer\.model"):
            ids_in_llama_cpp(tmp_path / "out", tmp_path / "bare.gguf")
