"""What a new run settles by its data, and what it refuses. Each refusal's advice is followed."""

import json
import re
import shutil

import pytest

from jaxtrain import plan
from jaxtrain.config import load_config
from jaxtrain.data import Sources, open_training_data, prepare
from jaxtrain.data.raw import files
from jaxtrain.engine.running.settling import settle_new_run
from jaxtrain.errors import InputError
from jaxtrain.preview import preview
from tests.data.helpers import chat, write_ids, write_rows, write_tokenizer

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
LLAMA |= {"intermediate_size": 8, "vocab_size": 320, "max_position_embeddings": 500}
DPO = "train.objective=dpo"


def settled(*settings):
    config = load_config(*settings)
    return settle_new_run(config, Sources(config), lambda message: None)


def advice(key, *settings, cause):
    """The setting that the refusal names for that key."""
    with pytest.raises(InputError, match=cause) as refusal:
        settled(*settings)
    return re.findall(rf"{key}=[\w,-]+", str(refusal.value))[-1].rstrip(",")


def imported(folder, tokenizer=False, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    if tokenizer:
        write_tokenizer(folder)
    return f"model.init_from={folder}"


def training_on(tmp_path, *rows, name="a.jsonl"):
    return f"data.train={write_rows(tmp_path / name, rows)}"


def asked(size):
    """As bytes, it has 20 tokens more than its question."""
    return {"messages": chat("q" * size, "a")}


@pytest.mark.parametrize(
    ("row", "seq_len"),
    [
        (asked(109), 128),
        (asked(110), 256),
        ({"prompt": "q" * 300, "completion": "a"}, 384),
        ({"input_ids": [1] * 300, "labels": [-100] * 299 + [1]}, 384),
        ({"input_ids": [1] * 300, "labels": [-100] + [1] * 299}, 128),
        ({"text": "t" * 9000}, 128),
    ],
    ids=["fits", "chat", "completion", "masked ids", "unmasked ids", "text"],
)
def test_an_unset_length_grows_to_hold_every_prompt_with_its_answer(tmp_path, row, seq_len):
    for mesh in ("dp=1", "tp=2,cp=4"):
        assert settled(training_on(tmp_path, asked(1), row), {"mesh": mesh}).data.seq_len == seq_len


def test_it_grows_for_pairs_for_held_out_chats_and_without_packing(tmp_path):
    pair = {"prompt": "q" * 100, "chosen": "a", "rejected": "b"}
    assert settled(training_on(tmp_path, pair), DPO).data.seq_len == 256
    held_out = f"data.eval={write_rows(tmp_path / 'b.jsonl', [asked(600)])}"
    assert settled(training_on(tmp_path, asked(1)), held_out).data.seq_len == 640
    (row,) = preview(load_config(training_on(tmp_path, asked(200)), "data.packing=false"), rows=1).rows
    assert row.documents[0].pieces == [(f"user:\n{'q' * 200}\nassistant:\n", False), ("a<|endoftext|>", True)]


def test_a_length_that_was_given_stays_and_is_refused(tmp_path):
    run = training_on(tmp_path, {"text": "t" * 900}, asked(200)), "data.seq_len=128"
    works = advice(r"data\.seq_len", *run, cause=r"of 220 tokens does not fit.*data\.long_documents=split, drop or")
    assert settled(*run, works).data.seq_len == 256
    for policy in ("split", "drop", "truncate"):
        assert settled(*run, f"data.long_documents={policy}").data.seq_len == 128
    config = load_config(run[0]).replace(data={"seq_len": 128})
    with pytest.raises(InputError, match="does not fit"):
        settle_new_run(config, Sources(config), print)


def test_it_grows_only_to_the_models_context(tmp_path):
    model = imported(tmp_path / "model"), "data.tokenizer=bytes"
    assert settled(*model, training_on(tmp_path, asked(480))).data.seq_len == 500
    run = *model, training_on(tmp_path, asked(200), asked(700))
    works = advice(r"data\.seq_len", *run, cause="line 2: a document of 720 tokens .* the model's context")
    assert settled(*run, works).data.seq_len == 768
    assert [settled(*run, f"data.long_documents={how}").data.seq_len for how in ("drop", "truncate")] == [256, 500]
    assert advice(r"data\.seq_len", training_on(tmp_path, asked(9000)), cause="seq_len=8192") == "data.seq_len=9024"


def test_longrope_follows_the_grown_length(tmp_path):
    factors = {"short_factor": [1, 1], "long_factor": [2, 2], "original_max_positions": 128, "factor": 4}
    model = {"model": {"head_dim": 4, "rope_scaling": {"type": "longrope", **factors}}}
    assert settled(model, training_on(tmp_path, asked(200))).model.rope_scaling.long


def test_pairs_with_equal_sides_are_left_out_and_counted(tmp_path):
    answers = [(" After some thought, I say yes", " After some thought, I say no"), (" yes", " no"), (" a", " a")]
    rows = training_on(tmp_path, *({"prompt": "Q:", "chosen": good, "rejected": bad} for good, bad in answers))
    data = open_training_data(settled(rows, DPO, "data.seq_len=32", "data.long_documents=truncate"))
    count, read = data.all_rows()
    assert (count, bytes(token for token in read(0, 1)["targets"][0] if 0 <= token < 256)) == (1, b" yes no")
    assert "a.jsonl: 2 pairs left out, whose two sides have equal tokens" in data.summary(1)
    with pytest.raises(InputError, match="same tokens in every pair"):
        preview(load_config(training_on(tmp_path, {"prompt": "Q:", "chosen": "a", "rejected": "a"}), DPO))


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe", "small"])
def test_a_model_for_trying_things_has_default_data_and_bytes(tmp_path, preset):
    assert preview(load_config(f"model.preset={preset}", training_on(tmp_path, {"text": "a"}))).summary[0] == (
        "tokenizer: bytes"
    )
    assert load_config(f"model.preset={preset}").model.defaults_to_bytes


def test_other_models_must_name_their_data(tmp_path):
    for model in ("model.preset=llama3-70b", "model.vocab=50257", imported(tmp_path / "model", tokenizer=True)):
        assert advice(r"data\.train", model, cause="data.train is not set") == "data.train=python-source"
        assert settled(model, "data.train=synthetic").data.train == "synthetic"


@pytest.mark.parametrize("other_file", [None, "tekken.json", "tokenizer.model"])
def test_other_models_must_name_a_tokenizer_for_text_but_not_for_ids(tmp_path, other_file):
    model = imported(tmp_path / "model") if other_file else "model.vocab=128256"
    if other_file:
        (tmp_path / "model" / other_file).write_text("{}")
    ids = [{"input_ids": [1, 2]}] * 20
    settled(model, training_on(tmp_path, *ids))
    prepare(write_rows(tmp_path / "b.jsonl", [{"text": "ab"}]), tmp_path / "unnamed")
    for run in (
        [training_on(tmp_path, {"text": "ab"}, name="text.jsonl")],
        [training_on(tmp_path, *ids, asked(1), name="late.jsonl")],
        ["data.train=synthetic", f"data.eval={tmp_path}/b.jsonl"],
        [f"data.train={tmp_path}/unnamed"],
    ):
        settled(model, *run, advice(r"data\.tokenizer", model, *run, cause="no tokenizer is named"))
    prepare(tmp_path / "b.jsonl", tmp_path / "named", "bytes")
    settled(model, f"data.train={tmp_path}/named")


def test_a_corpus_is_not_made_bytes_before_that_refusal(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    advice(r"data\.tokenizer", "model.vocab=128256", training_on(tmp_path, {"text": "ab"}), cause="no tokenizer")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("[a.jsonl, b.jsonl]", "b.jsonl"),
        ("b.jsonl", "b.jsonl"),
        ("*.jsonl", "b.jsonl"),
        ("both", "b.jsonl"),
        ("[a.jsonl, b.jsonl]", "only-b"),
        ("both", "only-b"),
        ("[a.jsonl, b.jsonl]", "other/link.jsonl"),
        ("[a.jsonl, b.jsonl]", "other/copy.jsonl"),
        ("[a.jsonl, only-b]", "other/b-again"),
    ],
)
def test_held_out_data_is_never_trained_on(tmp_path, monkeypatch, train, held_out, large):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "HASHED_BYTES", 1 if large else 1000)
    paths = [write_ids(tmp_path / f"{name}.jsonl", [[1, number]]) for number, name in enumerate("ab")]
    prepare(paths, "both")
    prepare(paths[1], "only-b")
    shutil.copytree("only-b", "other/b-again")
    shutil.copy("b.jsonl", "other/copy.jsonl")
    (tmp_path / "other/link.jsonl").symlink_to(paths[1])
    with pytest.raises(InputError, match=r"takes in .*, which data\.eval holds out"):
        settled(f"data.train={train}", f"data.eval={held_out}")
    settled("data.train=a.jsonl", f"data.eval={held_out}")


def test_a_paused_source_and_a_file_that_has_been_written_anew_may_be_held_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(write_ids(tmp_path / "a.jsonl", [[1, 2]]), "store")
    write_ids(tmp_path / "a.jsonl", [[3, 4]])
    run = "data.train=[{store: 1}, {a.jsonl: 0}]", "data.eval=a.jsonl"
    settled(*run)
    with pytest.raises(InputError, match="holds out"):
        settled(*run, "data.phases=[{step: 5, weights: {store: 1, a.jsonl: 1}}]")


@pytest.mark.parametrize("names", [("train", "my_test"), ("rows", "validation")])
def test_a_glob_that_takes_in_a_held_out_split_is_refused(tmp_path, names):
    for number, name in enumerate(names):
        write_ids(tmp_path / f"{name}.jsonl", [[1, number]])
    with pytest.raises(InputError, match=rf"{names[1]}\.jsonl is named as held-out data"):
        settled(f"data.train={tmp_path}/*.jsonl")


def test_a_plan_is_for_the_length_that_the_run_will_have(tmp_path, capsys):
    assert plan.main([training_on(tmp_path, asked(200)), "--gpus", "1", "--top", "1"]) == 0
    assert "data.seq_len=256" in capsys.readouterr().out
    assert plan.main([f"data.train={tmp_path}/gone.jsonl", "--gpus", "1", "--top", "1"]) == 0
