import random

import numpy as np
import pytest

from jaxtrain.data import describe_difference, open_eval_data, prepare
from jaxtrain.errors import InputError
from tests.data.helpers import chat, config_for, marked_store, open_data, read_steps, write_rows, write_tokenizer
from tests.data.templates import PLAIN

DPO = {"objective": "dpo"}
ASKED, GOOD, BAD = chat("a", "of", "red"), *([{"role": "assistant", "content": text}] for text in ("cat", "dog"))
PROMPT = "<|start|>user:a<|end|><|start|>assistant:of<|end|><|start|>user:red<|end|><|start|>assistant:"
SHAREGPT = [{"from": "gpt" if index == 1 else "human", "value": each["content"]} for index, each in enumerate(ASKED)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"prompt": ASKED, "chosen": "cat", "rejected": "dog"},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "red", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "cat"}, "rejected": BAD[0]},
        {"instruction": "red", "history": [["a", "of"]], "chosen": "cat", "rejected": "dog"},
    ],
)
def test_every_form_of_a_chat_pair_has_a_loss_on_its_two_answers_only(tmp_path, row):
    tokenizer = write_tokenizer(tmp_path / "t", PLAIN)
    prepare(write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "out", tokenizer, objective="dpo")
    assert marked_store(tmp_path / "out") == [PROMPT + "«cat<|end|>»", PROMPT + "«dog<|end|>»"]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "the red", "chosen": " cat", "rejected": " dog"}, {"chosen": "the red cat", "rejected": "the red dog"}],
)
def test_a_pair_of_texts(tmp_path, row):
    made = prepare(write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "out", write_tokenizer(tmp_path / "t"))
    assert marked_store(tmp_path / "out") == ["<s>the red« cat</s>»", "<s>the red« dog</s>»"]
    assert made["objective"] == "dpo"


def numbered_pairs(lengths):
    ids = iter(range(1, 100_000))
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {name: [next(ids) for _ in range(size)] for name, size in zip(names, sizes, strict=True)} for sizes in lengths
    ]


def pairs_in(batch):
    """The targets of each pair's two sides, read as the step reads them: from the segments' numbers."""
    found = []
    for targets, segments, positions in zip(batch["targets"], batch["segments"], batch["positions"], strict=True):
        assert segments.max() % 2 == 0
        sides = [segments == number for number in range(1, segments.max() + 1)]
        assert all(positions[side].tolist() == list(range(side.sum())) for side in sides)
        answers = [targets[side & (targets != -100)].tolist() for side in sides]
        found += zip(answers[0::2], answers[1::2], strict=True)
    return found


@pytest.mark.parametrize("packing", [True, False])
def test_pairs_stay_whole_and_each_row_has_one_number(tmp_path, packing):
    draw = random.Random(0)
    rows = numbered_pairs([[draw.randint(1, 4) for _ in range(3)] for _ in range(40)] + [[4, 4, 5]])
    files = [str(write_rows(tmp_path / name, part)) for name, part in (("a.jsonl", rows[:15]), ("b.jsonl", rows[15:]))]
    data = open_data(files, run=DPO, seq_len=16, packing=packing, holdout=0.2)
    count, read = data.all_rows()
    everything = read(0, count + 2)
    assert everything["row_ids"].tolist() == [*range(count), -1, -1]
    assert everything["row_ids"].dtype == np.int64
    assert (everything["segments"].max() > 2) == packing
    held_out = []
    for source in open_eval_data(data.config).values():
        size, read_held_out = len(source), source.batches(len(source))[0]
        assert source.batches(size + 1)[0](0, size + 1)["row_ids"].tolist() == [*range(size), -1]
        held_out += pairs_in(read_held_out(0, size))
    assert held_out
    assert sorted(pairs_in(everything) + held_out) == [(row["chosen_ids"], row["rejected_ids"]) for row in rows]
    drawn, _ = read_steps(data, 12)
    np.testing.assert_equal(drawn, {key: values[drawn["row_ids"]] for key, values in everything.items()})


def test_a_long_pair_is_refused_dropped_or_truncated_as_a_whole(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", numbered_pairs([[1, 1, 1], [1, 9, 2], [6, 1, 1], [1, 2, 1]]))
    for policy in (None, "split", "error"):
        with pytest.raises(InputError, match=r"line 3: a pair of 14 tokens does not fit.*=drop or truncate"):
            open_data(path, run=DPO, long_documents=policy)
    dropped, truncated = (open_data(path, run=DPO, long_documents=policy) for policy in ("drop", "truncate"))
    assert pairs_in(dropped.all_rows()[1](0, 4)) == [([2], [3]), ([25, 26], [27])]
    assert pairs_in(truncated.all_rows()[1](0, 4)) == [([2], [3]), ([5, 6, 7, 8, 9], [14, 15]), ([25, 26], [27])]
    assert "a.jsonl: 2 pairs too long for data.seq_len=8, dropped" in dropped.summary(1)
    assert "a.jsonl: 1 pair too long for data.seq_len=8, truncated" in truncated.summary(1)
    assert "2 dropped and are now 1 dropped, 1 truncated" in describe_difference(
        dropped.fingerprint, truncated.fingerprint
    )


def test_the_rows_must_suit_the_objective(tmp_path):
    pairs, texts = (
        write_rows(tmp_path / "p.jsonl", numbered_pairs([[1, 1, 1]])),
        write_rows(tmp_path / "t.jsonl", [{"text": "ab"}]),
    )
    (plain := tmp_path / "t.txt").write_text("ab")
    prepare(pairs, tmp_path / "pairs")
    prepare(texts, tmp_path / "texts")
    for source in (pairs, tmp_path / "pairs"):
        with pytest.raises(InputError, match=rf"{source.name}.*only train\.objective=dpo"):
            open_data(source)
    for source in (texts, plain, tmp_path / "texts", "synthetic"):
        with pytest.raises(InputError, match=r"train\.objective=dpo needs"):
            open_data(source, run=DPO)
    with pytest.raises(InputError, match=r"data\.eval: .*t\.jsonl, line 1: train\.objective=dpo needs"):
        open_eval_data(config_for(pairs, run=DPO, eval=texts))
    assert "row_ids" not in read_steps(open_data(texts), 1)[0]
