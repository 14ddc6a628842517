"""`train.tasks` and a callback's samples, against `transformers` on the run's export."""

import json

import pytest
import torch

from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.data import load_tokenizer
from jaxtrain.data.loader.tasks import open_tasks
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.callbacks import CallbackModel
from jaxtrain.errors import InputError
from jaxtrain.evaluate import evaluate
from tests.huggingface_models import load_model
from tests.training import SMALL, rows_of

WORDS = {"a": "ox", "b": "hen", "c": "cat", "d": "yak", "e": "eel", "f": "fox"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def greedy(model, prompt, count):
    ids = model.generate(torch.tensor([list(prompt.encode())]), max_new_tokens=count, do_sample=False)[0, len(prompt) :]
    return load_tokenizer("bytes").decode(ids)


def log_probability(model, prompt, choice):
    ids = torch.tensor([list(f"{prompt} {choice}".encode())])
    return model(ids).logits.log_softmax(-1)[0, :-1].gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum().item()


@pytest.mark.slow
def test_scores_and_samples_on_a_mesh_are_those_of_the_export(tmp_path):
    known = [{"text": f"{key}: {word}\n"} for key, word in list(WORDS.items())[:4]]
    choices = [{"prompt": f"{key}:", "choices": [*WORDS.values()], "answer": word} for key, word in WORDS.items()]
    tasks = {
        "pick": write_rows(tmp_path / "pick.jsonl", choices),
        "say": write_rows(tmp_path / "say.jsonl", [{"question": f"{key}:", "answer": it} for key, it in WORDS.items()]),
    }
    settings = {"data": {"train": write_rows(tmp_path / "text.jsonl", known * 20)}, "train": {"tasks": tasks}}
    more = "model.layers=2", "optimizer.lr=0.02", "train.steps=60", "train.eval_every=30", "checkpoint.every=60"

    def sample(row, model):
        if row["step"] == 60:
            model.log(texts=model.generate(["a:", "c: c"], max_tokens=5), twice=2 * row["eval/pick/accuracy"])

    summary = train(load_config(*SMALL, *more, settings, mesh="tp=2,pp=2,dp=2"), tmp_path / "run", callbacks=[sample])
    convert(summary.out, tmp_path / "export")
    model, right = load_model(tmp_path / "export"), {"accuracy": 0, "accuracy_norm": 0}
    for key, word in WORDS.items():
        scores = {it: log_probability(model, f"{key}:", it) for it in WORDS.values()}
        right["accuracy"] += (max(scores, key=scores.get) == word) / 6
        right["accuracy_norm"] += (max(scores, key=lambda it, scores=scores: scores[it] / len(it)) == word) / 6
    said = sum(greedy(model, f"{key}:", 20).partition("\n")[0].strip() == word for key, word in WORDS.items())
    assert 0 < said < 6 and 0 < right["accuracy"] < 1
    assert summary.eval == {"pick": pytest.approx(right), "say": {"exact_match": said / 6}}
    rows = rows_of(summary.out)
    assert [row["step"] for row in rows if "eval/say/exact_match" in row] == [30, 60] and len(rows) == 60
    assert rows[-1]["texts"] == [greedy(model, "a:", 5), greedy(model, "c: c", 5)]
    assert rows[-1]["twice"] == pytest.approx(2 * right["accuracy"])
    assert evaluate(summary.out, f"train.tasks={tasks['pick']}") == {
        "step": 60,
        "tasks": {"pick": summary.eval["pick"]},
    }


def opened(path, text, *settings):
    path.write_text(text)
    return open_tasks(load_config(f"train.tasks={path}", *settings), load_tokenizer("bytes", "plain"))[path.stem]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "Q", "choices": ["x", "y"], "answer": 1}'),
        ("a.jsonl", '{"question": "Q", "options": ["x", "y"], "answer": "B"}'),
        ("a.json", '[{"query": "Q ", "endings": ["x", "y"], "label": "1"}]'),
        ("a.jsonl", '{"question": "Q", "choices": {"text": [" x", " y"], "label": ["1", "2"]}, "answerKey": "2"}'),
        ("a.csv", "\ufeffQuestion,choices,Answer\r\nQ,\"['x', 'y']\",y\r\n"),
    ],
)
def test_the_usual_spellings_are_one_question(name, text, tmp_path):
    ((question, continuations, _),) = opened(tmp_path / name, text).questions
    assert question.right == 1
    assert [(bytes(ids.tolist()), start) for ids, start in continuations] == [(b"Q x", 1), (b"Q y", 1)]


def test_messages_go_through_the_chat_template(tmp_path):
    messages = [{"role": "user", "content": "Q"}]
    task = opened(tmp_path / "a.jsonl", json.dumps({"messages": messages, "answer": 7}))
    assert task.holds_chats and task.questions[0].question.texts == ["7"]
    assert task.questions[0].prompt.tolist() == load_tokenizer("bytes", "plain").chat_prompt(messages)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "Q"}', "line 1: no answer"),
        ('{"prompt": "Q", "choices": ["x", "y"], "answer": 2}', "none of the 2 choices"),
        ('{"prompt": "Q", "choices": ["x", "y"], "answer": true}', "none of the 2 choices"),
        ('{"prompt": "Q", "choices": [1, 2], "answer": 1}', "two texts or more"),
        ('{"prompt": "Q", "choices": "[\\"1\\", \\"2\\"]", "answer": "1"}', "Give its letter"),
        ('{"prompt": "Q", "answer": "a\\nb"}', "one line of text"),
        ('{"prompt": "Q", "answer": "a"}\n{"prompt": "Q", "choices": ["x", "y"], "answer": 0}', "line 2: only some"),
        ('{"prompt": "' + "Q" * 200 + '", "answer": "a"}', "data.seq_len=202 would work"),
        ('{"input_ids": [1], "answer": "a"}', "Give it as text"),
        ('{"prompt": " ", "answer": "a"}', "line 1"),
    ],
)
def test_a_bad_row_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=f"train.tasks: .*{message}"):
        opened(tmp_path / "a.jsonl", text)


def test_a_callback_cannot_displace_the_runs_figures_or_keep_the_model():
    model = CallbackModel({"step": 1, "eval/a/loss": 2}, load_tokenizer("bytes"), 257, None)
    for call, message in [
        (lambda: model.log(noise_scale=1), "my_noise_scale would work"),
        (lambda: model.log(mine={1}), "cannot write a set"),
        (lambda: model.generate("text"), "a list of texts"),
        (lambda: model.generate([""]), "a token or more"),
        (lambda: setattr(model, "is_open", False) or model.generate(["a"]), "only during that call"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
