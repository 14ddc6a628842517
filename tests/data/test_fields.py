"""No field that bears on training is ignored, and nothing that a row has already is added again."""

import pytest

from jaxtrain.data import load_tokenizer, prepare
from jaxtrain.errors import InputError
from jaxtrain.prepare import main
from tests.data import templates
from tests.data.helpers import chat, marked_store, stored, write_byte_tokenizer, write_rows, write_tokenizer
from tests.data.test_chats import AGENT, TOOLS, call, reply, result
from tests.data.test_forms import ONE_TURN, SECOND_ONLY, SYSTEM, USER, write_csv, write_parquet
from tests.data.test_new_runs import DPO, advice, settled, training_on

ASKED, GOOD, BAD = chat("the red"), reply("cat"), reply("dog")
PAIR = [USER.format("the red") + f"<|start|>assistant:«{answer}<|end|>»" for answer in ("cat", "dog")]
TEXTS = {"chosen": "cat", "rejected": "dog"}


def texts_of(tmp_path, row, template=templates.WITH_TOOLS, **options):
    """The same from each container."""
    found = []
    for write, name in ((write_rows, "a.jsonl"), (write_csv, "a.csv"), (write_parquet, "a.parquet")):
        tokenizer = write_tokenizer(tmp_path / "t", template)
        prepare(write(tmp_path / name, [row]), tmp_path / "out", tokenizer, overwrite=True, **options)
        found.append(marked_store(tmp_path / "out"))
    assert found[1:] == found[:-1]
    return found[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASKED, **TEXTS},
        {"conversation": ASKED, "chosen": GOOD, "rejected": BAD},
        {"context": ASKED, "chosen": [GOOD], "rejected": [BAD]},
        {"query": "the red", **TEXTS},
        {"context_messages": ASKED, **TEXTS},
        {"input": "", "problem": "the red", **TEXTS},
        {"messages": [*ASKED, GOOD], **TEXTS},
        {"messages": [*ASKED, GOOD], "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"messages": [*ASKED, GOOD], "rejected_response": "dog"},
        {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
        {"query": "the red", "response": "cat", "rejected_response": "dog"},
        {"question": "the red", "chosen": "the red cat", "rejected": "the red\ndog"},
        {"context": "harmless", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    ],
    ids=" ".join,
)
def test_a_pair_has_its_prompt_once_under_any_trainers_name(tmp_path, row):
    assert texts_of(tmp_path, row, objective="dpo") == PAIR


def test_a_pairs_prompt_is_not_taken_for_a_chat_to_tune_on(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "of", "red"), **TEXTS}])
    assert prepare(path, tmp_path / "out")["objective"] == "dpo"
    with pytest.raises(InputError, match=r"only train\.objective=dpo"):
        settled(f"data.train={path}")


def test_a_system_message_beside_a_pairs_sides_keeps_its_question(tmp_path):
    system = {"role": "system", "content": "of"}
    for row in (
        {"prompt": "the red", "chosen": [system, GOOD], "rejected": [system, BAD]},
        {"prompt": [system, *ASKED], "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
        {"prompt": ASKED, "chosen": [system, *ASKED, GOOD], "rejected": [system, *ASKED, BAD]},
        {"system_prompt": "of", "question": "the red", **TEXTS},
    ):
        assert texts_of(tmp_path, row) == [SYSTEM + side for side in PAIR]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [*chat("a"), {"role": "ai", "content": "cat"}]}, ONE_TURN),
        ({"messages": [{"role": " User.", "content": "a"}, GOOD | {"weight": "1"}]}, ONE_TURN),
        ({"conversation": [{"human": "a", "assistant": "cat"}]}, ONE_TURN),
        ({"query": "a", "response": "cat", "history": [["a", "dog"]]}, SECOND_ONLY),
        ({"messages": chat("a", "cat"), "history": [["a", "dog"]]}, SECOND_ONLY),
        ({"messages": chat("a", "dog", "a"), "response": "cat"}, SECOND_ONLY),
        ({"messages": [GOOD], "prompt": "a"}, ONE_TURN),
        ({"messages": [*chat("a"), reply("dog", loss_scale=0), *chat("a", "cat")]}, SECOND_ONLY),
        ({"messages": chat("a", "cat"), "label": True, "loss_weight": 1, "advantages": "many"}, ONE_TURN),
        ({"text": "cat", "label": 0, "weight": 4.5}, "«<s>cat</s>»"),
        ({"input_ids": [0, 2, 3], "token_weights": [0, 0, 1.0]}, "«<s><|start|><|end|>»"),  # Still counted.
        ({"input_ids": [0, 2, 3], "advantages": [0, 0, 1.0]}, "<s><|start|>«<|end|>»"),
        ({"input_ids": [0, 2, 3], "labels": [0, 2, 3], "action_mask": [0, 0, 1]}, "<s><|start|>«<|end|>»"),
        ({"input_ids": [0, 2, 3], "prompt_ids_len": 2}, "<s><|start|>«<|end|>»"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_other_trainers_fields_are_honoured(tmp_path, row, expected):
    assert texts_of(tmp_path, row) == [expected]


def test_ms_swifts_calls_are_one_reply(tmp_path):
    calls = [{"role": "tool_call", "content": f'{{"name": "{name}", "arguments": {{"n": 1}}}}'} for name in "ab"]
    swift = [*chat("a", "the"), *calls, {"role": "tool_response", "content": "42"}, GOOD]
    usual = [*chat("a"), call("a", "b", content="the"), result("42"), GOOD]
    assert texts_of(tmp_path, {"messages": swift}) == texts_of(tmp_path, {"messages": usual})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 2], "advantages": [0.5, -1.0]}, "advantages is"),
        ({"prompt": "a", "completion": "b", "advantages": -0.3}, "advantages is"),
        ({"text": "a", "loss_scale": 2}, "loss_scale is"),
        ({"messages": chat("a", "b"), "weight": 0.5}, "weight is"),
        ({"prompt": "a", **TEXTS, "sample_weight": 3}, "sample_weight is"),
        ({"messages": chat("a", "b"), "label": False}, "should not learn"),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "should not learn"),
        ({"prompt": "a", "response": "b", "label": 0}, "should not learn"),
        ({"text": "ab", "prompt": "a", "completion": "b", "label": False}, "should not learn"),
        ({"messages": chat("a", "b"), "loss_mask": [0, 1]}, "has no input_ids"),
        ({"input_ids": [1, 2], "shift_labels": [2, -100]}, "shift_labels is not read"),
        ({"messages": [*chat("a"), {"role": "Tutor", "content": "b"}, *chat("c", "d")]}, "answers a question"),
        ({"prompt": "a", "chosen_ids": [1], "rejected_ids": [2]}, "would have no prompt"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_mark_that_cannot_be_honoured_is_refused(tmp_path, row, cause):
    objective = "dpo" if any("chosen" in name for name in row) else None
    for path in (write_rows(tmp_path / "a.jsonl", [row]), write_csv(tmp_path / "a.csv", [row])):
        with pytest.raises(InputError, match=f"line [12]: .*{cause}"):
            prepare(path, tmp_path / path.suffix, objective=objective)


def test_a_row_of_weight_0_is_left_out_and_unused_fields_are_named(tmp_path):
    rows = [{"id": 1, "text": "a", "sample_weight": 0, "image": "x"}, {"id": 2, "text": "b", "sample_weight": 1}]
    for path in (write_rows(tmp_path / "a.jsonl", rows), write_parquet(tmp_path / "a.parquet", rows)):
        left_out, unused = prepare(path, tmp_path / "out", overwrite=True)["notes"]
        assert (stored(tmp_path / "out"), unused) == ([[98, 256]], "fields not used: id, image")
        assert left_out.startswith("left out, since sample_weight is 0 (1 row")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "<s><s>cat</s></s>"}, "«<s>cat</s>»"),
        ({"text": "<s>cat</s>\n"}, "«<s>cat</s>\n»"),
        ({"prompt": "the red", "completion": "the red cat"}, "<s>the red« cat</s>»"),
        ({"prompt": "<s>the red", "completion": "<s> cat</s>\n"}, "<s>the red« cat</s>\n»"),
        ({"prompt": "a", "completion": "a cat"}, "<s>a«a cat</s>»"),
        ({"prompt": chat("a"), "completion": chat("a", "cat")}, ONE_TURN),
        ({"instruction": "a", "output": "cat</s>"}, ONE_TURN),
        ({"messages": chat("a", "<|start|>assistant:cat<|end|></s>\n")}, ONE_TURN),
        ({"instruction": "<|start|>user:a<|end|><|start|>assistant:", "output": "cat<|end|>"}, ONE_TURN),
    ],
)
def test_a_prompt_a_start_token_and_an_end_token_each_come_once(tmp_path, row, expected):
    assert texts_of(tmp_path, row) == [expected]


def test_templated_and_joined_pairs_and_prompts(tmp_path):
    joined = {"prompt": "the red", "chosen": "the red cat", "rejected": "the red dog"}
    assert texts_of(tmp_path, joined) == ["<s>the red« cat</s>»", "<s>the red« dog</s>»"]
    whole = {side: PAIR[0].partition("«")[0] + answer for side, answer in TEXTS.items()}
    assert [text.count("the red") for text in texts_of(tmp_path, {"query": "the red", **whole})] == [1, 1]
    thinking = {"prompt": "a", "chosen": "<|start|>the user: cat", "rejected": "<|start|>the user: dog"}
    assert texts_of(tmp_path, thinking)[0].startswith("<s>a«<|start|>")
    starting = "{{ bos_token }}" + templates.PLAIN
    assert texts_of(tmp_path, {"messages": chat("<s>a", "cat")}, starting) == ["<s>" + ONE_TURN]
    with pytest.raises(InputError, match="already printed"):
        texts_of(tmp_path, {"instruction": SECOND_ONLY.partition("«")[0], "output": "cat"})
    tokenizer = load_tokenizer(tmp_path / "t")
    assert tokenizer.encode("<s>cat") == tokenizer.encode("cat")


NO_SYSTEM = templates.PLAIN.replace("in messages", "in messages if m.role != 'system'")
LONG = "Which of the rivers is longest?"


@pytest.mark.parametrize(
    ("template", "row", "kinds"),
    [
        (templates.PLAIN, {"messages": [*chat("a"), call("f", content="b")]}, "tool_calls"),
        (templates.PLAIN, {"messages": [*chat("a"), reply("b", thinking="c")]}, "reasoning"),
        (templates.WITH_TOOLS, {"messages": [*chat("a"), call("f", thinking="c"), result("1"), GOOD]}, "reasoning"),
        (NO_SYSTEM, {"system": "of", "messages": chat("a", "b")}, "system"),
        (NO_SYSTEM, {"system": "of", "messages": chat("a", "b"), "tools": TOOLS}, "system,tools"),
        (templates.PLAIN, {"messages": chat("a", "b"), "images": ["a.png"]}, "media"),
        (templates.PLAIN, {"prompt": "a", "completion": "b", "context": LONG}, "fields"),
        (templates.PLAIN, {"task": LONG, "chosen": "The Nile", "rejected": "The Alps"}, "fields"),
        (templates.PLAIN, {"query": None, "chosen": "Nile", "rejected": "Alps"}, "fields"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_run_refuses_to_lose_part_of_a_row_unless_it_is_accepted(tmp_path, capsys, template, row, kinds):
    tokenizer = write_byte_tokenizer(tmp_path / "t", template, ["<|start|>", "<|end|>"])
    raw, run = (
        training_on(tmp_path, row),
        [f"data.tokenizer={tokenizer}", "model.vocab=300", *[DPO] * ("chosen" in row)],
    )
    assert main([str(tmp_path / "a.jsonl"), "--tokenizer", str(tokenizer), "--out", str(tmp_path / "out")]) == 0
    assert f"data.accept_dropped={kinds}" in capsys.readouterr().out
    for data in ([raw], [f"data.train={tmp_path}/out"]):
        works = advice(r"data\.accept_dropped", *run, *data, cause="would never see.*line 1")
        assert works == f"data.accept_dropped={kinds}"
        settled(*run, *data, works)
    with pytest.raises(InputError, match="would never see"):
        settled(*run, raw, "data.accept_dropped=documents")


THOUGHT = reply("b", thinking="c")


@pytest.mark.parametrize(
    ("tokenizer", "row"),
    [
        (templates.QWEN, {"messages": [*chat("a"), THOUGHT, *chat("a"), THOUGHT]}),
        (templates.QWEN, {"messages": [*chat("a"), THOUGHT, *chat("a")]}),
        (templates.QWEN, {"messages": chat("a", "b"), "chat_template_kwargs": {"enable_thinking": False}}),
        (templates.HARMONY, {"messages": [*chat("a"), call("f", thinking="c"), result("1"), THOUGHT]}),
        ((templates.CUTS_REASONING,), {"messages": chat("a", "<think>c d</think>b", "a", "b")}),
        (
            (templates.PLAIN.replace("m.content", "m.content.replace('/brief', '')"),),
            {"messages": chat("/brief a", "b")},
        ),
        ((templates.PLAIN,), {"instruction": LONG, "prompt": f"Task: {LONG}", "response": "b", "input": "geography"}),
    ],
)
def test_what_templates_drop_by_design_is_no_loss(tmp_path, tokenizer, row):
    folder = write_byte_tokenizer(tmp_path / "t", *tokenizer)
    assert prepare(write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "out", folder)["dropped"] == []


@pytest.mark.parametrize("content", [None, ""])
def test_calls_that_are_printed_only_beside_a_null_content_are_trained(tmp_path, content):
    rows = [{"messages": [AGENT[0], AGENT[1] | {"content": content}, AGENT[2], GOOD]}]
    folder = write_byte_tokenizer(tmp_path / "t", *templates.DEEPSEEK)
    assert prepare(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", folder)["dropped"] == []
    assert marked_store(tmp_path / "out") == [
        '<|user|>go<|assistant|>«<|call|>cat{"n": 1}<|endoftext|>»<|tool|>red<|assistant|>«cat<|endoftext|>»'
    ]
