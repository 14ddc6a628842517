"""Under LoRA, the rows of added and untrained tokens train too, and go to and from PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.config import load_config, resolve
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.settling import settle
from jaxtrain.errors import InputError
from jaxtrain.evaluate import evaluate
from jaxtrain.generate import generate
from jaxtrain.huggingface.weights.adapters import read_adapters
from jaxtrain.monitoring.summary import elastic_folder
from jaxtrain.settings.number_ranges import members
from tests.data.helpers import chat, write_byte_tokenizer, write_ids, write_rows
from tests.engine.saved_runs import Bench
from tests.families.published import assert_logits_match, stored_weights
from tests.huggingface_models import load_model, save_model
from tests.layouts import merged
from tests.sampled import saved_weights
from tests.training import column

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|unused|>"]
END_OF_TEXT, START, END, UNUSED = range(256, 260)


def save_base(folder, change=None, **keys):
    """`change` is given the embedding and the head."""
    model = save_model(folder, **{"vocab_size": 260, "max_shard_size": "1GB"} | keys)
    if change:
        change(model.model.embed_tokens.weight.data, model.lm_head.weight.data)
        model.save_pretrained(folder)
    return write_byte_tokenizer(folder, CHATML, SPECIAL)


def never_trained(*tables):
    for table in tables:
        table[START:] = table[:START].mean(0)


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", [{"messages": chat("a", "yes")}, {"messages": chat("b", "no")}])


def chosen(out, *settings):
    given = load_config("lora.rank=2", *settings)
    return members(settle(given, resolve(given), out, elastic_folder, print).config.tuning.tokens)


def copied(table, token, other):
    return lambda *tables: tables[table][token].copy_(tables[table][other] + 1e-3)


@pytest.mark.parametrize(
    ("stops", "change", "tokens"),
    [
        (END_OF_TEXT, never_trained, [START, END]),
        (END_OF_TEXT, None, [START, END]),
        (END, None, []),
        (END, copied(1, END, UNUSED), [END]),
        (END, copied(1, START, UNUSED), []),
        (END, lambda embedding, head: embedding[START].zero_(), [START]),
    ],
    ids=["base", "base with random rows", "chat model", "a twin in the head", "a twin never written", "a row of zeros"],
)
def test_which_tokens_train(tmp_path, chats, stops, change, tokens):
    base = save_base(tmp_path / "base", change, eos_token_id=stops)
    assert chosen(tmp_path / "run", f"model.init_from={base}", f"data.train={chats}") == tokens


def test_text_trains_none_and_the_user_has_the_last_word(tmp_path, chats, capsys):
    base, run = f"model.init_from={save_base(tmp_path / 'base', never_trained)}", tmp_path / "run"
    assert chosen(run, base, f"data.train={write_rows(tmp_path / 'a.jsonl', [{'text': 'Some text.'}])}") == []
    assert chosen(run, base, f"data.train={write_ids(tmp_path / 'b.jsonl', [[1, UNUSED, 2]])}") == [UNUSED]
    assert chosen(run, base, f"data.train={chats}", "lora.tokens=[]") == []
    assert chosen(run, base, f"data.train={chats}", "lora.tokens=7") == [7]
    assert "leaves out the untrained tokens 257-258" in capsys.readouterr().out
    assert chosen(run, base, f"data.train={chats}", "lora.tokens=null") == [START, END]
    assert chosen(run, base, f"data.train={chats}", "train.freeze=embed,head") == []


def test_added_tokens_train_but_not_the_rows_that_pad_them(tmp_path, chats):
    base, grown = tmp_path / "base", write_byte_tokenizer(tmp_path / "grown", CHATML, SPECIAL)
    save_model(base)
    settings = f"model.init_from={base}", f"data.train={chats}", f"data.tokenizer={grown}", "model.vocab=272"
    assert chosen(tmp_path / "run", *settings) == [START, END, UNUSED]
    assert load_config(*settings, "lora.rank=2").lora.tokens == ((START, 271),)  # As `plan` and `explain` see it.
    for tuning in ("lora.rank=0", "lora.rank=2"):
        with pytest.raises(InputError, match=r"tokens 257-258, which model\.vocab=272 adds, but embed is frozen"):
            chosen(tmp_path / "run", *settings, tuning, "train.freeze=embed")


@pytest.mark.slow
def test_a_branch_that_needs_more_rows_keeps_its_parents_adapters(tmp_path, chats):
    base = f"model.init_from={save_base(tmp_path / 'base', never_trained)}"
    parent = Bench(base, "lora.rank=2", "lora.tokens=5", shape=())
    parent.save(tmp_path / "parent", 1)
    branch = base, f"data.train={chats}", f"checkpoint.load={tmp_path}/parent", "lora.rank=2"
    assert chosen(tmp_path / "branch", *branch) == [5, START, END]
    with pytest.raises(InputError, match=r"lora\.tokens was \[5\].*load_optimizer=false would work"):
        Bench(*branch, "lora.tokens=5,257-258", shape=()).restore(tmp_path / "branch")
    bench = Bench(*branch, "lora.tokens=5,257-258", "checkpoint.load_optimizer=false", shape=())
    before, after = parent.state(1).weights, bench.restore(tmp_path / "branch")[0].weights
    np.testing.assert_array_equal(after["layers.mlp.up.lora_b"], before["layers.mlp.up.lora_b"])
    np.testing.assert_array_equal(after["head.lora_rows"], [before["head.lora_rows"][0], *before["head"][START:UNUSED]])


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "is_grown"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.sampled(every=4)
def test_a_base_model_learns_to_stop_in_every_form(tmp_path, chats, tied, is_grown, capsys):
    base, run, shape = tmp_path / "base", tmp_path / "run", {"tie_word_embeddings": tied, "num_hidden_layers": 1}
    settings = [f"model.init_from={base}", f"data.train={chats}", "data.seq_len=32", "train.global_batch=2"]
    settings += ["lora.rank=4", "optimizer.lr=0.02", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    if is_grown:
        save_model(base, **shape)
        settings += [f"data.tokenizer={write_byte_tokenizer(tmp_path / 'grown', CHATML, SPECIAL)}", "model.vocab=260"]
    else:
        save_base(base, never_trained, **shape)
    train(load_config(*settings, "train.steps=60", "checkpoint.every=58"), run)
    assert "train too: '<|im_start|>' '<|im_end|>'" in capsys.readouterr().out
    losses = column(run, "loss")

    convert(run, tmp_path / "merged")
    convert(run, adapter := tmp_path / "adapter", adapter=True)
    checkpoint = find_checkpoint(run, notify=print)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    for model in (theirs, load_model(tmp_path / "merged")):
        assert_logits_match(model, checkpoint.config.model, saved_weights(checkpoint))
    for folder in (run, tmp_path / "merged", adapter):
        reply = generate(folder, "a", chat=True, temperature=0)
        assert (reply["text"], reply["finished"]) == ("yes", True)
    prompt, stopping = torch.tensor([reply["prompt_ids"]]), transformers.GenerationConfig.from_pretrained(adapter)
    made = theirs.generate(prompt, generation_config=stopping, max_new_tokens=9)
    assert made[0, prompt.numel() :].tolist() == [*b"yes", END]
    assert theirs(made[:, :-1]).logits[0, -1].softmax(0)[END] > 0.9  # With frozen rows, it is one of three equals.

    again = load_config(f"model.init_from={base}", f"lora.init_from={adapter}")
    assert (again.tuning.tokens, again.model.vocab) == (checkpoint.config.tuning.tokens, 260)
    assert_logits_match(theirs, again.model, merged(again, stored_weights(again.model) | read_adapters(again)))
    if not is_grown:
        return
    held_out = f"data.eval={chats}", "data.seq_len=32"
    assert evaluate(run, *held_out, mesh="tp=2")["loss"] == pytest.approx(
        evaluate(adapter, *held_out, mesh="dp=1")["loss"], abs=1e-5
    )
    checkpoint.folder.withdraw()
    assert train(load_config(*settings, "train.steps=60", mesh="dp=2,tp=2,pp=2"), run).steps_run == 2
    assert column(run, "loss") == pytest.approx(losses, abs=1e-4)


def saved_by_peft(base, out, vocab=None, **settings):
    model = load_model(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], **settings))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(out)
    return model.eval()


@pytest.mark.parametrize(
    ("tied", "settings", "tokens"),
    [
        (False, {"trainable_token_indices": [200, 7]}, ((7, 7), (200, 200))),
        (True, {"trainable_token_indices": [200, 7]}, ((7, 7), (200, 200))),
        (
            False,
            {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 258]}, "vocab": 259},
            ((3, 4), (257, 258)),
        ),
        (True, {"vocab": 259}, ((257, 258),)),
        (False, {"modules_to_save": ["lm_head"], "vocab": 259}, ((0, 258),)),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, ((0, 256),)),
    ],
)
def test_rows_and_tables_that_peft_saved_give_its_logits(tmp_path, tied, settings, tokens):
    save_model(tmp_path / "base", tie_word_embeddings=tied, num_hidden_layers=1)
    theirs = saved_by_peft(tmp_path / "base", tmp_path / "adapter", **settings)
    config = load_config(f"model.init_from={tmp_path}/base", f"lora.init_from={tmp_path}/adapter")
    assert config.lora.tokens == tokens
    assert_logits_match(theirs, config.model, merged(config, stored_weights(config.model) | read_adapters(config)))
    whole = load_config(f"model.init_from={tmp_path}/adapter").model
    assert_logits_match(theirs, whole, stored_weights(whole))


@pytest.mark.parametrize(
    ("settings", "keys", "setting", "message"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {}, "", "apart, which this model ties"),
        ({"modules_to_save": ["lm_head"]}, {}, "", "apart, which this model ties"),
        ({"modules_to_save": ["norm"]}, {}, "", r"it has \S+norm\.weight"),
        ({"trainable_token_indices": [5, 9]}, {}, "lora.tokens=5", "lora.tokens=5,9 would work"),
        ({"trainable_token_indices": [5, 9]}, {"trainable_token_indices": [5]}, "", r"has the shape \(2, 32\)"),
        ({"trainable_token_indices": [5]}, {"trainable_token_indices": [-1]}, "", "must list different tokens' ids"),
        ({}, {"trainable_token_indices": [5]}, "", "lacks their rows"),
        ({"vocab": 259}, {}, "model.vocab=257", "model.vocab=259 would work"),
    ],
)
def test_rows_that_would_be_lost_are_refused(tmp_path, settings, keys, setting, message):
    save_model(tmp_path / "base", tie_word_embeddings=True, num_hidden_layers=1)
    saved_by_peft(tmp_path / "base", tmp_path / "adapter", **settings)
    (file := tmp_path / "adapter/adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | keys))
    with pytest.raises(InputError, match=message):
        read_adapters(
            load_config(f"model.init_from={tmp_path}/base", f"lora.init_from={file.parent}", *setting.split())
        )
