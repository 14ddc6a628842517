"""A long prompt or chat gives the tokens that it would give if short, for work that grows with its length."""

import random

import pytest

from jaxtrain.data import load_tokenizer, prepare
from jaxtrain.data.raw import readers
from jaxtrain.data.raw.forms import read_row
from jaxtrain.data.raw.records import FilePosition, ReadOptions
from jaxtrain.data.tokenising import job, long_chats, tokenizer
from jaxtrain.data.tokenising.chat import ChatTemplate
from jaxtrain.data.tokenising.chat_text import chat_text
from jaxtrain.data.tokenising.library import Backend
from jaxtrain.errors import InputError
from tests.data import templates
from tests.data.helpers import chat, prose, stored, write_byte_tokenizer, write_rows, write_tokenizer
from tests.data.test_chats import call, reply, result
from tests.data.test_tokenizer import MOVING_SYSTEM, NO_END_TOKEN

PUBLISHED = {name: getattr(templates, name) for name in ("HARMONY", "GLM", "QWEN", "DEEPSEEK")}
HABITS = {name: getattr(templates, name) for name in ("NUMBERS_CALLS", "CHECKS_ORDER", "REWRITES_THE_LAST")}
HABITS |= {"MOVING_SYSTEM": MOVING_SYSTEM, "NO_END_TOKEN": NO_END_TOKEN, "MARKS_REPLIES": templates.MARKS_REPLIES}
TOKENIZERS = PUBLISHED | {name: (text, ["<|start|>", "<|end|>"]) for name, text in HABITS.items()}


def agent_chat(length, seed=0, calls=0.5):
    draw, messages = random.Random(seed), [{"role": "system", "content": "of"}]
    while len(messages) < length:
        messages += chat(prose(2, draw.random()))
        while draw.random() < calls and len(messages) < length:
            messages += [call("cat", thinking="t"), result(draw.choice(["red", {"n": 42}]))]
        messages.append(reply(prose(2, draw.random()), thinking="t", weight=int(draw.random() < 0.8)))
    return [*messages, *chat("a", "cat")]


def text_of(messages, folder):
    (record,) = read_row({"messages": messages}, FilePosition("a.jsonl", 1), ReadOptions())
    return chat_text(record, load_tokenizer(folder))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_long_chat_has_the_replies_that_rendering_all_of_it_finds(tmp_path, monkeypatch, name):
    folder = write_byte_tokenizer(tmp_path / "t", *TOKENIZERS[name])
    prints_calls = "tool_calls" in TOKENIZERS[name][0]
    chats = [agent_chat(40, seed, calls * prints_calls) for seed, calls in enumerate((0.5, 1))]
    monkeypatch.setattr(long_chats, "MOST_MESSAGES_AT_ONCE", 0)
    in_parts = [text_of(messages, folder) for messages in chats]
    monkeypatch.setattr(long_chats, "FEWEST_EXCHANGES", 100)
    assert in_parts == [text_of(messages, folder) for messages in chats]


@pytest.mark.parametrize("calls", [0, 1], ids=["turns", "one turn of calls"])
def test_the_messages_rendered_grow_with_a_chats_length(tmp_path, monkeypatch, calls):
    folder, counts, render = write_byte_tokenizer(tmp_path / "t", *templates.QWEN), [], ChatTemplate.render

    def counting(self, messages, *more):
        counts[-1] += len(messages)
        return render(self, messages, *more)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for length in (50, 200):
        counts.append(0)
        text_of(agent_chat(length, calls=calls), folder)
    assert counts[1] < 5 * counts[0]


def test_a_template_that_depends_on_all_of_a_chat_has_a_limit(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": agent_chat(40, calls=0)}])
    template = templates.PLAIN.replace(":{{ m.content }}", "{{ '.' * loop.index }}:{{ m.content }}")
    assert prepare(path, tmp_path / "out", chat_template=template)["documents"] == 1
    monkeypatch.setattr(long_chats, "MOST_MESSAGES_AT_ONCE", 20)
    with pytest.raises(InputError, match=r"line 1: .*the limit is 20 messages"):
        prepare(path, tmp_path / "again", chat_template=template)


LONG = prose(2000)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": LONG, "completion": f" {LONG}"},
        {"prompt": LONG, "chosen": " cat", "rejected": " dog"},
        {"messages": chat(LONG, LONG, "a", "cat")},
    ],
    ids=" ".join,
)
def test_a_long_prompt_reaches_the_library_in_pieces_that_change_no_token(tmp_path, monkeypatch, style, row):
    path, folder = write_rows(tmp_path / "a.jsonl", [row]), write_tokenizer(tmp_path / "t", templates.PLAIN, style)
    prepare(path, tmp_path / "whole", folder)
    for module in (readers, tokenizer):
        monkeypatch.setattr(module, "LONGEST_UNCUT", 200)
    monkeypatch.setattr(job, "BATCH_CHARACTERS", 400)
    sizes = []
    for method in (Backend.encode, Backend.encode_marked):

        def measuring(self, texts, *more, encode=method):
            sizes.append(sum(map(len, texts)))
            return encode(self, texts, *more)

        monkeypatch.setattr(Backend, method.__name__, measuring)
    prepare(path, tmp_path / "pieces", folder)
    assert 200 < max(sizes) <= 4 * 201
    for column in ("tokens", "labels"):
        assert stored(tmp_path / "pieces", column) == stored(tmp_path / "whole", column)
