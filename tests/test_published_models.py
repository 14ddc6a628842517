"""`evaluate` and `generate` on a Hugging Face folder, and where a tuned model stops."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from jaxtrain import evaluate, generate, verify
from jaxtrain.convert import convert
from jaxtrain.data import load_tokenizer, open_training_data, prepare
from jaxtrain.engine.continuing import PlacedModel
from jaxtrain.errors import InputError
from jaxtrain.objectives.objective import Reply
from tests.data import templates
from tests.data.helpers import chat, write_rows, write_tokenizer
from tests.engine.saved_runs import Bench, load_config, write_documents
from tests.huggingface_models import save_model

END_OF_TEXT, END_OF_TURN = 1, 3


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base model: it has no template, and stops only at the end of a text."""
    folder = tmp_path_factory.mktemp("base")
    reference = save_model(folder, vocab_size=320, eos_token_id=END_OF_TEXT)
    write_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder, reference


@pytest.fixture
def stops(monkeypatch):
    seen = []
    replies = [Reply([], None, False)]
    monkeypatch.setattr(PlacedModel, "replies", lambda _, __, rules, ___: seen.append(set(rules.stop_ids)) or replies)
    return seen


@pytest.mark.slow
def test_a_folder_gives_the_loss_and_the_text_of_transformers(base, tmp_path):
    folder, reference = base
    documents = [torch.tensor([ids]) for ids in write_documents(tmp_path / "a.jsonl", 5)]
    total = sum(reference(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    result = evaluate.evaluate(folder, f"data.eval={tmp_path}/a.jsonl", "data.seq_len=16", mesh="dp=1")
    assert result["loss"] * result["tokens"] == pytest.approx(total, rel=1e-5)
    made = generate.generate(folder, "the cat", max_tokens=8, temperature=0)
    expected = reference.generate(torch.tensor([made["prompt_ids"]]), max_new_tokens=8, do_sample=False)[0].tolist()
    assert made["prompt_ids"] + made["ids"] + [END_OF_TEXT] * made["finished"] == expected


def test_what_a_folder_cannot_do_is_named(base):
    with pytest.raises(InputError, match=r"data\.eval=held_out\.jsonl"):
        evaluate.evaluate(base[0])
    with pytest.raises(InputError, match=r"--step 3 .* is a Hugging Face model"):
        generate.generate(base[0], "a", step=3)


def test_a_system_message_goes_before_the_prompt(base, tmp_path, stops, capsys):
    tuned = write_tokenizer(tmp_path / "t", templates.PLAIN)
    assert generate.main([str(base[0]), "--prompt", "a", "--system", "of", "--tokenizer", str(tuned), "--json"]) == 0
    prompt = load_tokenizer(tuned).decode(json.loads(capsys.readouterr().out)["prompt_ids"], special_tokens=True)
    assert prompt == "<|start|>system:of<|end|><|start|>user:a<|end|><|start|>assistant:"
    assert stops == [{END_OF_TEXT, END_OF_TURN}]
    deaf = write_tokenizer(tmp_path / "u", templates.PLAIN.replace("in messages", "in messages[-1:]"))
    with pytest.raises(InputError, match="--system has no effect"):
        generate.generate(base[0], "a", system="of", tokenizer=str(deaf))


@pytest.mark.parametrize("closing", ["<|end|>", "<|end|>\n\n"], ids=["token", "token and line end"])
def test_a_base_model_tuned_on_chats_stops_where_its_replies_ended(base, tmp_path, stops, closing):
    (template := tmp_path / "chat.jinja").write_text(templates.MARKS_REPLIES.replace("<|end|>", closing))
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "cat")}])
    settings = f"model.init_from={base[0]}", f"data.train={rows}", f"data.chat_template={template}"
    Bench(*settings, shape=()).save(tmp_path / "run", 1)
    template.unlink()
    generate.generate(tmp_path / "run", "a")
    convert(tmp_path / "run", tmp_path / "out")
    generate.generate(tmp_path / "out", "a", chat=True)
    assert stops == [{END_OF_TEXT, END_OF_TURN}] * 2
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [END_OF_TEXT, END_OF_TURN]
    assert "{% generation %}" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.slow
def test_each_command_names_the_tensors_that_it_leaves_out(tmp_path, stops, capsys):
    save_model(tmp_path, "glm4_moe", max_shard_size="1GB", num_hidden_layers=1, first_k_dense_replace=0)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    safetensors.torch.save_file(
        tensors | {"model.layers.1.enorm.weight": torch.ones(2)}, tmp_path / "model.safetensors"
    )
    small = ["data.seq_len=8", "train.global_batch=2", "data.tokenizer=bytes", "--mesh", "dp=1"]
    for command, arguments in (
        (generate, [str(tmp_path), "--prompt", "a", "--tokenizer", "bytes"]),
        (evaluate, [str(tmp_path), "data.eval=synthetic", *small]),
        (verify, [f"model.init_from={tmp_path}", "data.train=synthetic", *small]),
    ):
        assert command.main(arguments) == 0
        assert capsys.readouterr().err.count("multi-token prediction (tensors model.layers.1.*: 1)") == 1


def test_another_tokenizers_ids_are_never_advised_and_are_warned_of(base, tmp_path):
    other = write_tokenizer(tmp_path / "other", seed=1)
    prepare(rows := write_rows(tmp_path / "a.jsonl", [{"text": "the cat"}]), tmp_path / "store", other)
    with pytest.raises(InputError, match=f"Prepare it again with --tokenizer {base[0]}") as refusal:
        open_training_data(load_config(f"model.init_from={base[0]}", f"data.train={tmp_path}/store"))
    assert "data.tokenizer" not in str(refusal.value)
    for tokenizer, is_warned_of in ((other, True), (write_tokenizer(tmp_path / "same", templates.PLAIN), False)):
        config = load_config(f"model.init_from={base[0]}", f"data.train={rows}", f"data.tokenizer={tokenizer}")
        assert ("is not the one that" in open_training_data(config).summary(1)[-1]) == is_warned_of
