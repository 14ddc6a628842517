"""What a chat template does to a row: where the loss falls, and what is lost."""

import json

import pytest

from jaxtrain.data import load_tokenizer, prepare
from jaxtrain.errors import InputError
from tests.data import templates
from tests.data.helpers import chat, marked_store, open_data, stored, write_rows, write_tokenizer


def call(*names, content="", **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"n": 1}}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(content):
    return {"role": "tool", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


AGENT = [*chat("go"), call("cat"), result("red"), call("dog", "cat", content="a "), result("42"), reply("the")]
TOOLS = [{"type": "function", "function": {"name": "cat"}}]


def prepared(tmp_path, template, *rows):
    path = write_rows(tmp_path / "a.jsonl", [row if isinstance(row, dict) else {"messages": row} for row in rows])
    notes = prepare(path, tmp_path / "out", write_tokenizer(tmp_path / "t", template))["notes"]
    return marked_store(tmp_path / "out"), [note.replace(f"{path}, ", "") for note in notes[:-1]]


def trained(text):
    return [part.partition("»")[0].removesuffix("<|end|>") for part in text.split("«")[1:] if "<|end|>»" in part]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("NUMBERS_CALLS", ["#1 cat", "a #2 dog#3 cat", "the"]),
        ("CHECKS_ORDER", ['cat({"n": 1})', 'a dog({"n": 1})cat({"n": 1})', "the"]),
        ("REWRITES_THE_LAST", ['cat({"n": 1})', 'a dog({"n": 1})cat({"n": 1})', "(now)the"]),
        ("JOINS_STRINGS", ['!{"n": 1}', 'a !{"n": 1}!{"n": 1}', "the"]),
    ],
)
def test_calls_carry_a_loss_and_their_results_do_not(tmp_path, template, expected):
    (whole, ending_in_a_call), _ = prepared(tmp_path, getattr(templates, template), AGENT, AGENT[:2])
    assert trained(whole) == expected
    assert [text.removeprefix("(now)") for text in trained(ending_in_a_call)] == expected[:1]


def test_a_result_may_be_an_object(tmp_path):
    (text,), _ = prepared(tmp_path, templates.JOINS_STRINGS, [*AGENT[:2], result({"ok": True})])
    assert text.endswith('tool:{"ok": true}<|end|>')


@pytest.mark.parametrize("template", ["PLAIN", "MARKS_REPLIES"])
def test_a_reply_of_weight_0_is_context(tmp_path, template):
    (text,), notes = prepared(
        tmp_path, getattr(templates, template), [*chat("a"), reply("dog", weight=0), *chat("a", "cat")]
    )
    assert (trained(text), "assistant:dog<|end|>" in text, notes) == (["cat"], True, [])


THOUGHT = [*chat("a"), reply("cat", reasoning="of")]


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (templates.PLAIN, {"messages": chat("a", "cat"), "tools": TOOLS}, "tool definitions"),
        (templates.PLAIN, [*chat("a"), call("cat", content="cat")], "tool calls"),
        (templates.NUMBERS_CALLS, AGENT, "the arguments of tool calls"),
        (templates.WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"), AGENT, "tool results"),
        (
            templates.PLAIN.replace("in messages", "in messages[-2:]"),
            [{"role": "system", "content": "a"}, *chat("a", "cat")],
            "system messages",
        ),
        (
            templates.PLAIN.replace("m.content", "m.content.split('red')[-1]"),
            chat("a", "the red cat"),
            "parts of assistant messages",
        ),
        (templates.CUTS_REASONING, chat("a", "<think>of red</think>cat"), "reasoning"),
        (templates.PLAIN, THOUGHT, "reasoning"),
        (templates.REASONS, {"messages": THOUGHT, "chat_template_kwargs": {"brief": True}}, "reasoning"),
        (templates.PLAIN, {"messages": chat("a", "cat"), "documents": [{"a": 1}]}, "the template argument documents"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_the_template_drops_is_named_and_counted(tmp_path, template, row, lost):
    _, notes = prepared(tmp_path, template, chat("a", "cat"), row, row)
    assert notes == [f"warning: the chat template does not print {lost} (2 rows; first at line 2)"]


def test_nothing_is_reported_of_a_row_that_is_printed_whole(tmp_path):
    escaping = templates.WITH_TOOLS.replace("m.content", "m.content | trim | tojson")
    assert (
        prepared(tmp_path, escaping, {"messages": [*AGENT, *chat(' "a"\nb ', "<think>a</think>b")], "tools": TOOLS})[1]
        == []
    )


def test_a_call_that_is_not_printed_never_teaches_an_empty_reply(tmp_path):
    (text,), notes = prepared(tmp_path, templates.PLAIN, [*AGENT[:3], reply("the")])
    assert trained(text) == ["the"]
    assert notes[0] == "warning: the chat template does not print tool calls (1 row; first at line 1)"
    with pytest.raises(InputError, match="line 1: the chat template does not print tool calls"):
        prepared(tmp_path, templates.PLAIN, AGENT[:3])


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained_on_by_any_of_its_names(tmp_path, name):
    texts, notes = prepared(tmp_path, templates.REASONS, [*chat("a"), reply("cat", **{name: "of"})])
    assert (trained(texts[0]), notes) == (["(of)cat"], [])


@pytest.mark.parametrize("place", ["file", "settings"])
def test_a_template_named_tool_use_serves_rows_with_tools_and_is_saved(tmp_path, place):
    listed = [{"name": "default", "template": templates.PLAIN}, {"name": "tool_use", "template": templates.WITH_TOOLS}]
    folder = write_tokenizer(tmp_path / "t", listed if place == "settings" else templates.PLAIN)
    if place == "file":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(templates.WITH_TOOLS)
    rows = [{"messages": [*chat("a"), call("cat", content="a ")], "tools": tools} for tools in (TOOLS, None)]
    prepare(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", folder)
    assert list(map(trained, marked_store(tmp_path / "out"))) == [['a cat({"n": 1})'], ["a "]]
    prepare(tmp_path / "a.jsonl", tmp_path / "again", tmp_path / "out" / "tokenizer")
    assert stored(tmp_path / "again") == stored(tmp_path / "out")


def test_a_base_model_is_given_a_template(tmp_path):
    base, path = write_tokenizer(tmp_path / "base"), write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "cat")}])
    with pytest.raises(InputError, match=r"data\.chat_template=plain would work"):
        open_data(path, tokenizer=base, bad_rows="skip")
    prepare(path, tmp_path / "plain", base, chat_template="plain")
    assert marked_store(tmp_path / "plain") == ["user:\na\nassistant:\n«cat</s>»"]
    (file := tmp_path / "mine.jinja").write_text(templates.PLAIN)
    tuned = write_tokenizer(tmp_path / "tuned", templates.PLAIN)
    expected = open_data(path, tokenizer=tuned).fingerprint
    for template in (file, tuned, tuned / "tokenizer_config.json", templates.PLAIN):
        assert open_data(path, tokenizer=base, chat_template=template).fingerprint == expected
    with pytest.raises(InputError, match=r"data\.chat_template=(\S+) would work") as refusal:
        open_data(tmp_path / "plain", tokenizer=base)
    open_data(tmp_path / "plain", tokenizer=base, chat_template=str(refusal.value).split("=")[1].split()[0])
    for wrong, cause in ((tmp_path / "gone.jinja", "no such file"), (base, "holds no Jinja")):
        with pytest.raises(InputError, match=cause):
            load_tokenizer(base, wrong)


def test_an_overlong_chat_is_told_of_and_can_be_dropped_or_truncated(tmp_path):
    path = write_rows(
        tmp_path / "a.jsonl",
        [{"messages": each} for each in (chat("a", "b" * 30), chat("a" * 30, "b"), chat("a", "c"))],
    )

    def answers(policy):
        data = open_data(path, seq_len=24, long_documents=policy)
        count, read = data.all_rows()
        return [bytes(row[(row >= 0) & (row < 256)].tolist()) for row in read(0, count)["targets"]], "\n".join(
            data.summary(1)
        )

    assert (
        "2 documents too long for data.seq_len=24, split over several rows, "
        "so an answer may be trained without its prompt; "
        "data.long_documents=drop or truncate" in answers(None)[1]
    )
    assert answers("drop")[0] == [b"c"]
    kept, summary = answers("truncate")
    assert kept == [b"b" * 6, b"c"]
    assert "1 document too long for data.seq_len=24, truncated" in summary
    assert "1 document too long for data.seq_len=24, dropped, since no loss" in summary
    with pytest.raises(InputError, match=r"line 2: .*Nothing is left to train on\. data\.seq_len=64 would work"):
        open_data(write_rows(path, [{"messages": chat("a" * size, "b")} for size in (1, 2)]), long_documents="drop")


def agrees_with_transformers(tmp_path, folder, rows):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    prepare(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", folder)
    # The class that SmolLM2 names rebuilds its tokenizer in transformers 5, without the step that parts digits.
    saved = tmp_path / "out" / "tokenizer"
    for theirs in (PreTrainedTokenizerFast.from_pretrained(folder), AutoTokenizer.from_pretrained(saved)):
        expected = [
            theirs.apply_chat_template(row["messages"], tools=row.get("tools"), **row.get("chat_template_kwargs", {}))[
                "input_ids"
            ]
            for row in rows
        ]
        assert stored(tmp_path / "out") == expected
    return theirs


@pytest.mark.slow
def test_every_template_gives_the_tokens_of_transformers(tmp_path):
    rows = [
        {"messages": AGENT, "tools": TOOLS},
        {"messages": [*chat("a", "<think>of</think>naïve 東京"), *THOUGHT]},
        {"messages": THOUGHT, "chat_template_kwargs": {"brief": True}},
    ]
    for name in (
        "PLAIN",
        "NUMBERS_CALLS",
        "CHECKS_ORDER",
        "REWRITES_THE_LAST",
        "CUTS_REASONING",
        "REASONS",
        "MARKS_REPLIES",
    ):
        folder = write_tokenizer(tmp_path / name / "t", getattr(templates, name))
        (settings := folder / "tokenizer_config.json").write_text(
            settings.read_text().replace('{"content": "</s>"}', '"</s>"')
        )
        if name == "PLAIN":
            (folder / "chat_template.jinja").write_text(templates.PLAIN)
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates" / "tool_use.jinja").write_text(templates.WITH_TOOLS)
        agrees_with_transformers(tmp_path / name, folder, rows)


@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [*chat("What is 2 + 2?\n", "\n Five."), *chat("Really? 🙂", "No:  4, in 東京 too. ")]
    theirs = agrees_with_transformers(
        tmp_path, name, [{"messages": messages}, {"messages": [{"role": "system", "content": "Be brief."}, *messages]}]
    )
    for text in marked_store(tmp_path / "out"):
        # The header's line end and the reply's are one token.
        assert [part.partition("»")[0] for part in text.split("«")[1:]] == [
            "\n\n Five.<|im_end|>",
            "No:  4, in 東京 too. <|im_end|>",
        ]
    rows = [{"text": "One.\n\nTwo 🙂"}, {"prompt": "The sky is", "completion": " blue."}, {"text": "Done.<|im_end|>"}]
    prepare(write_rows(tmp_path / "b.jsonl", rows), tmp_path / "b", name)
    texts = ["One.\n\nTwo 🙂", "The sky is blue.", "Done."]
    assert stored(tmp_path / "b") == [theirs.encode(text + theirs.eos_token) for text in texts]
    assert json.loads((tmp_path / "b" / "store.json").read_text())["tokenizer"]["eos_id"] == theirs.eos_token_id
