"""Weights are never trained, sampled or exported with a tokenizer whose ids mean something else."""

import json
import shutil

import pytest
import tokenizers

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.convert import convert
from jaxtrain.errors import InputError
from tests.engine.saved_runs import RELEASED, Bench, write_documents
from tests.training import write_text

WORDS = ["?", "</s>", *(f"word{number}" for number in range(255))]


def write_words(folder, words):
    folder.mkdir(exist_ok=True)
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "?")
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    return f"data.tokenizer={folder}"


@pytest.mark.parametrize("how", ["resume", "branch"])
def test_another_tokenizer_may_add_tokens_but_not_move_them(how, tmp_path):
    Bench(write_words(tmp_path / "first", WORDS[:200])).save(run := tmp_path / "run", 1)
    settings, out = ([], run) if how == "resume" else ([f"checkpoint.load={run}"], tmp_path / "branch")
    with pytest.raises(InputError, match=r"another tokenizer.* a copy of (\S+)\.") as refusal:
        Bench(*settings, write_words(tmp_path / "moved", WORDS[::-1])).restore(out)
    copy = shutil.copytree(str(refusal.value).rpartition(" ")[2][:-1], tmp_path / "copy")
    for tokenizer in (f"data.tokenizer={copy}", write_words(tmp_path / "longer", WORDS)):
        bench = Bench(*settings, tokenizer)
        bench.restore(out)
        assert not any("warning" in line for line in bench.said)


def test_ids_that_are_no_bytes_are_never_taken_for_bytes(tmp_path):
    write_documents(ids := tmp_path / "ids.jsonl", vocab=400)
    text = write_text(tmp_path / "text.jsonl")
    for data in (ids, text):
        Bench(f"data.train={data}", "model.vocab=400").save(tmp_path / data.stem, 1)
    assert find_checkpoint(tmp_path / "text", notify=print).choose_tokenizer(None, pytest.fail) == "bytes"
    with pytest.raises(InputError, match="Name the one that made them with --tokenizer"):
        convert(tmp_path / "ids", tmp_path / "model")
    words = write_words(tmp_path / "words", WORDS)
    assert convert(tmp_path / "ids", tmp_path / "model", tokenizer=str(tmp_path / "words")) == 1
    branch = ("model.vocab=400", f"data.train={text}", f"checkpoint.load={tmp_path}/ids")
    with pytest.raises(InputError, match=r"Set data\.tokenizer to the tokenizer that made them"):
        Bench(*branch).restore(tmp_path / "branch")
    Bench(*branch, words).restore(tmp_path / "branch")


def test_tokens_that_a_run_adds_need_rows(tmp_path):
    settings = (f"model.init_from={RELEASED}/huggingface", write_words(tmp_path / "words", [*WORDS, "new"]))
    with pytest.raises(InputError, match=r"model\.vocab=258 would work"):
        Bench(*settings, shape=()).restore(tmp_path / "run")
    assert Bench(*settings, "model.vocab=258", shape=()).restore(tmp_path / "run")[0].weights["embed"].shape[0] == 258


@pytest.mark.parametrize(
    ("parent", "is_named"), [("lora.rank=2", True), ("lora.rank=4", False), ("lora.rank=0", False)]
)
def test_a_branchs_adapters_name_the_published_model_only_if_they_belong_on_it(parent, is_named, tmp_path):
    def save(out, *settings):
        bench = Bench(f"model.init_from={RELEASED}/huggingface", *settings, shape=())
        with bench.open(tmp_path / out) as run:
            run.save(run.restore()[0], bench.progress(1))

    save("parent", parent)
    save("branch", "lora.rank=2", f"checkpoint.load={tmp_path}/parent", "checkpoint.load_optimizer=false")
    convert(tmp_path / "branch", tmp_path / "adapter", adapter=True)
    named = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == (f"{RELEASED}/huggingface" if is_named else None)
