"""A model learns to end its turn, and stops only there."""

import json

import pytest

from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.checkpoints.trained_tokenizer import as_trained, stop_ids
from jaxtrain.data import load_tokenizer, open_training_data, prepare
from jaxtrain.data.loader import reply_ends
from jaxtrain.errors import InputError
from tests.data import templates
from tests.data.helpers import chat, config_for, marked_store, write_byte_tokenizer, write_rows
from tests.data.test_chats import call, reply, result
from tests.engine.saved_runs import Bench

TWO_TURNS, REASONED = chat("Hi", "Yo", "Ok", "Go"), [*chat("2+2"), reply("4", thinking="sum")]
CALLING = [*chat("Hi"), call("f", thinking="ask"), result("1"), reply("Yo")]


def opened(tmp_path, tokenizer, *rows, version=2):
    path = write_rows(tmp_path / "a.jsonl", [row if isinstance(row, dict) else {"messages": row} for row in rows])
    folder = write_byte_tokenizer(tmp_path / "t", *tokenizer)
    return open_training_data(config_for(path, tokenizer=folder, seq_len=128, packing=False), rows_version=version)


def stops_of(data):
    return {data.tokenizer.decode([token], special_tokens=True) for token in data.tokenizer.reply_end_ids}


def targets_of(data):
    count, read = data.all_rows()
    return [data.tokenizer.decode(row[row >= 0], special_tokens=True) for row in read(0, count)["targets"]]


@pytest.mark.parametrize(
    ("rows", "stops"),
    [
        ([TWO_TURNS, REASONED], {"<|return|>"}),
        ([TWO_TURNS], {"<|return|>"}),
        ([CALLING[:2]], {"<|return|>", "<|call|>"}),
    ],
    ids=["some reason", "none reasons", "only a call"],
)
def test_the_end_of_gpt_oss_reasoning_is_no_stop(tmp_path, rows, stops):
    assert stops_of(opened(tmp_path, templates.HARMONY, *rows)) == stops


def test_every_answer_of_gpt_oss_learns_the_end_that_stops_it(tmp_path):
    final = "<|channel|>final<|message|>"
    data = opened(tmp_path, templates.HARMONY, TWO_TURNS, REASONED)
    assert targets_of(data) == [
        f"{final}Yo<|return|>{final}Go<|return|>",
        f"<|channel|>analysis<|message|>sum<|end|><|start|>assistant{final}4<|return|>",
    ]
    assert "Yo<|end|><|start|>user" in data.tokenizer.decode(data.all_rows()[1](0, 1)["inputs"][0], special_tokens=True)
    assert targets_of(opened(tmp_path, templates.HARMONY, TWO_TURNS, version=1))[0].startswith(f"{final}Yo<|end|>")


def masked(*ids):
    return {"input_ids": [64, *ids], "completion_mask": [0] + [1] * len(ids)}


THINK, THOUGHT, DONE, SPACE = 257, 258, 259, 32


@pytest.mark.parametrize(
    ("rows", "stops"),
    [
        ([masked(THINK, 87, THOUGHT, 78, 256), masked(THINK, 88, THOUGHT)], set()),
        ([masked(THINK, THOUGHT, *[SPACE] * 5, 78, DONE), masked(THINK, THOUGHT, SPACE)], {"<done>"}),
        ([masked(78, DONE, SPACE), {"input_ids": [78, 79]}, masked(78, DONE), {"input_ids": [78, 79]}], {"<done>"}),
    ],
    ids=["cut row", "space between", "another document follows"],
)
def test_a_token_from_which_a_reply_goes_on_is_no_stop(tmp_path, rows, stops):
    assert stops_of(opened(tmp_path, (None, ["<think>", "</think>", "<done>"]), *rows)) == stops


def test_one_reply_that_goes_on_is_found_outside_the_sample_of_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_ends, "_BLOCK_TOKENS", 8)
    monkeypatch.setattr(reply_ends, "_BLOCKS_FOR_ENDS", 1)
    rows = [masked(THINK, THOUGHT)] * 50 + [masked(THOUGHT, 78)]
    assert stops_of(opened(tmp_path, (None, ["<think>", "</think>"]), *rows)) == set()


def test_the_templates_end_stays_though_a_reply_quotes_it(tmp_path):
    assert stops_of(opened(tmp_path, templates.QWEN, chat("Hi", "a<|im_end|>b"))) == {"<|im_end|>"}


def test_declared_stops_stay_and_an_earlier_releases_wrong_one_goes(tmp_path):
    folder = write_byte_tokenizer(tmp_path / "t", *templates.HARMONY)
    bench = Bench(f"data.tokenizer={folder}", "model.vocab=300")
    end, final, called = bench.data.tokenizer.encode("<|end|><|return|><|call|>")
    bench.data.tokenizer.stop_on([end, final])
    bench.save(tmp_path / "run", 1)
    checkpoint = find_checkpoint(tmp_path / "run", notify=print)
    tokenizer = as_trained(checkpoint, load_tokenizer(checkpoint.tokenizer_spec))
    assert stop_ids(tokenizer, {"generation_config": {"eos_token_id": [called]}}) == [called, 256, final]


def marked(tmp_path, tokenizer, *chats):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    prepare(path, tmp_path / "out", write_byte_tokenizer(tmp_path / "t", *tokenizer), overwrite=True)
    return [[part.partition("»")[0] for part in text.split("«")[1:]] for text in marked_store(tmp_path / "out")]


GLM_TEXT, GLM_TOKENS = templates.GLM


@pytest.mark.parametrize("special", [8, 4, 0], ids=["all special", "tags not special", "none special"])
def test_glm_learns_the_token_of_whoever_speaks_next(tmp_path, special):
    tokenizer, asked = (GLM_TEXT, GLM_TOKENS[:special], GLM_TOKENS[special:]), '{"name": "f", "arguments": {"n": 1}}'
    answer, calling = "<think></think>Yo<|user|>", f"<think>ask</think><tool_call>{asked}</tool_call><|observation|>"
    assert marked(tmp_path, tokenizer, chat("Hi", "Yo"), chat("Hi", "Yo", "Ok", "Yo"), CALLING[:2], CALLING) == [
        [answer],
        [answer, answer],
        [calling],
        [calling, answer],
    ]
    assert stops_of(opened(tmp_path, tokenizer, CALLING)) == {"<|user|>", "<|observation|>"}


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (
            templates.PLAIN.replace("<|end|>", "{{ '<|end|>' if add_generation_prompt or not loop.last }}"),
            ["Yo<|end|>", "Go<|end|>"],
        ),
        (templates.MARKS_REPLIES.replace("<|end|>", ""), ["Yo<|start|>", "Go<|start|>"]),
        (templates.PLAIN.replace("<|", "<<"), ["Yo<<end|>", "Go<<end|><|endoftext|>"]),
        (
            templates.MARKS_REPLIES.replace("{% generation %}", "{% generation %}<|start|>").replace(
                "<|end|>{% endgeneration %}", "{% endgeneration %}<|end|>"
            ),
            ["<|start|>Yo<|end|>", "<|start|>Go<|end|>"],
        ),
    ],
    ids=["only between turns", "marked and open", "no token at all", "end outside the markers"],
)
def test_other_templates_that_would_leave_the_end_untrained(tmp_path, template, trained):
    assert marked(tmp_path, (template, ["<|start|>", "<|end|>"]), TWO_TURNS) == [trained]


def test_with_no_token_to_end_on_a_chat_is_refused(tmp_path):
    folder = write_byte_tokenizer(tmp_path / "t")
    (definition := folder / "tokenizer.json").write_text(definition.read_text().replace("endoftext", "other"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates.PLAIN}))
    with pytest.raises(InputError, match=r"could not learn to stop\. Name an eos_token"):
        prepare(write_rows(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}]), tmp_path / "out", folder)
