"""GRPO as a run: its data, its log, its failures and its resume."""

import json
import time

import pytest

from jaxtrain import evaluate, report
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.job.own_calls import share_out
from jaxtrain.job.team import ALONE
from jaxtrain.objectives import reward, rewards
from jaxtrain.planner import predict
from jaxtrain.preview import preview
from tests.data.helpers import write_rows
from tests.data.test_forms import write_csv, write_parquet
from tests.data.test_new_runs import settled
from tests.engine.saved_runs import saved_steps
from tests.training import column, rows_of

ROWS = [{"prompt": f"{n}<b>" + "+" * (n % 5), "answer": n} for n in range(12)]
SMALL = "model.layers=1 model.hidden=32 model.heads=2 model.kv_heads=2 model.mlp=32 data.seq_len=16 "
SMALL += "train.objective=grpo grpo.group=8 grpo.max_tokens=6 train.global_batch=16 optimizer.schedule=constant "
SMALL += "optimizer.warmup_steps=0 optimizer.lr=0.03"
CALLS_LEFT = [float("inf")]


@reward
def letters(row, reply):
    CALLS_LEFT[0] -= 1
    assert CALLS_LEFT[0] >= 0 and "answer" in row
    return sum(it.islower() and it.isascii() for it in reply) / 6


def config_for(path, *settings):
    return load_config(*SMALL.split(), f"data.train={path}", *settings)


@pytest.mark.slow
def test_the_reward_rises_and_a_run_that_failed_goes_on_with_the_same_samples(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    config = config_for(path, "grpo.reward=letters", "grpo.kl=0.01", "train.steps=14", "data.holdout=0.2")
    whole = train(config, tmp_path / "whole", quiet=True)
    given = column(whole.out, "reward")
    assert given[0] < 0.25 and given[-1] > 0.6 and whole.eval["holdout"]["reward"] > 0.6
    assert abs(column(whole.out, "kl")[0]) < 1e-6 < column(whole.out, "kl")[-1]

    CALLS_LEFT[0] = 5 * 16 + 3
    with pytest.raises(InputError, match=r"the reward function letters failed \(AssertionError.*test_grpo_runs\.py:"):
        train(config, tmp_path / "parts", quiet=True)
    CALLS_LEFT[0] = float("inf")
    assert saved_steps(tmp_path / "parts") == [5]
    train(config, tmp_path / "parts", quiet=True)
    for key in "replies", "kl", "loss":
        assert column(tmp_path / "parts", key) == column(whole.out, key)

    assert evaluate.evaluate(whole.out, mesh="dp=1")["sources"] == whole.eval
    assert report.main([str(whole.out), "--out", str(tmp_path / "page.html")]) == 0
    page, shown = (tmp_path / "page.html").read_text(), rows_of(whole.out)[-1]["replies"][0]["prompt"]
    assert "Held-out reward" in page and shown.replace("<b>", "&lt;b&gt;") in page and f"<td>{shown}" not in page


@pytest.mark.parametrize("write", [write_rows, write_csv, write_parquet])
def test_each_prompt_fills_a_group_of_rows(tmp_path, write):
    path = write(tmp_path / f"a.{write.__name__[6:].replace('rows', 'jsonl')}", ROWS)
    shown = preview(config_for(path, "data.shuffle=false", "train.epochs=2"), rows=17)
    assert [bytes(row.documents[0].ids).decode() for row in shown.rows[7:9] + shown.rows[16:]] == [
        it["prompt"] for it in ROWS[:3]
    ]
    assert "12 prompts, 12 rows; 2 epochs" in " ".join(shown.summary)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([*ROWS, {"prompt": "a"}], "", "line 13: the built-in rewards need a text or a number under one of answer"),
        ([{"prompt": "a", "answer": "b"}], "grpo.reward=last_number", "line 1: .* finds no number"),
        ([*ROWS, {"prompt": "a" * 12, "answer": 1}], "", "line 13: a prompt of 12 tokens .* data.seq_len=64 would"),
        (ROWS, "grpo.group=3", "train.global_batch=18 would work"),
        (ROWS, "grpo.reward=exact", "Did you mean exact_match"),
        (ROWS, "data.train=synthetic", "no rows with a prompt"),
    ],
)
def test_bad_input_is_named_before_anything_runs(tmp_path, rows, settings, message):
    with pytest.raises(InputError, match=message):
        preview(config_for(write_rows(tmp_path / "a.jsonl", rows), *settings.split()))


@pytest.mark.parametrize(("tokens", "mesh", "length"), [(12, "dp=1", 24), (12, "tp=2,cp=4", 32), (300, "dp=1", 320)])
def test_an_unset_length_is_what_a_prompt_and_its_reply_need(tmp_path, tokens, mesh, length):
    data = f"data.train={write_rows(tmp_path / 'a.jsonl', ROWS)}"
    config = settled("train.objective=grpo", f"grpo.max_tokens={tokens}", data, f"mesh={mesh}")
    assert config.data.seq_len == length


def test_a_slow_call_is_ended_and_named_even_if_it_catches_everything():
    def stubborn(index):
        try:
            time.sleep(30 * index)
        except Exception:
            time.sleep(30)

    with pytest.raises(InputError, match=r"^mine took over 0.2 s at .*test_grpo_runs\.py"):
        share_out("mine", stubborn, 2, 0.2, ALONE)


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("3 + 4\n#### 1,200", "It is $1200.00.", 1),
        (-3, "so x = -3", 1),
        (3, "pages 2-3", 1),
        (0.5, "about .5", 1),
        (12, "12 and then 13", 0),
        (12, "none", 0),
        (1, "9" * 9000, 0),
    ],
    ids=lambda value: json.dumps(value)[:20],
)
def test_the_last_numbers_are_compared(answer, reply, expected):
    assert rewards.last_number({"answer": answer}, reply) == expected


def test_the_plan_counts_the_sampling_and_the_reference():
    def planned(*settings):
        return predict(load_config("model.preset=llama3-1b", *settings, mesh="dp=8"))

    plain, short, long = planned(), *(planned("train.objective=grpo", f"grpo.max_tokens={n}") for n in (64, 2048))
    assert plain.step_time_s < short.step_time_s < long.step_time_s
    kept = planned("train.objective=grpo", "grpo.kl=0.1").memory["master_weights"] / plain.memory["master_weights"]
    assert kept == pytest.approx(1.5, abs=0.001)
