import json
import sys

import pytest
import torch

from jaxtrain import generate
from jaxtrain.engine.continuing import PlacedModel
from jaxtrain.objectives.objective import Reply
from tests.data.helpers import write_rows
from tests.engine.saved_runs import Bench
from tests.huggingface_models import save_model

# Longer than one piece, and not a multiple of it.
PROMPT = "Tell me [b]everything[/b] about naïve caches, and then about all the rest. "


def imported_run(folder, family):
    reference = save_model(folder / "source", family)
    bench = Bench(f"model.init_from={folder}/source", shape=())
    with bench.open(folder / "run") as run:
        run.save(run.restore()[0], bench.progress(1))
    return reference, folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return imported_run(tmp_path_factory.mktemp("generate"), "mistral")[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_greedy_text_is_that_of_transformers(tmp_path, capsys, family):
    reference, run = imported_run(tmp_path, family)
    ids = torch.tensor([list(PROMPT.encode())])
    expected = reference.generate(ids, max_new_tokens=60, do_sample=False)[0, ids.numel() :].tolist()
    assert generate.main([str(run), "--prompt", PROMPT, "--temperature", "0", "--max-tokens", "60", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(set(expected)) > 5
    assert result["ids"] + [256] * result["finished"] == expected


@pytest.mark.slow
def test_the_seed_decides_the_text_and_it_is_printed_as_it_is_returned(run, capsys):
    first, again, other = (generate.generate(run, "né", max_tokens=40, seed=seed) for seed in (0, 0, 1))
    assert first == again and first["ids"] != other["ids"]
    assert generate.main([str(run), "--prompt", "né", "--max-tokens", "40"]) == 0
    assert capsys.readouterr().out == f"né{first['text']}\n"
    assert (
        generate.generate(run, "né", max_tokens=1, temperature=0, dtype="bf16")["ids"]
        == (generate.generate(run, "né", max_tokens=1, temperature=0)["ids"])
    )


def test_characters_stay_whole_and_cannot_steer_a_terminal(run, capsys, monkeypatch):
    def replies(self, requests, rules, on_token):
        for token in (ids := list("東\x1b[2J京".encode())):
            on_token(token)
        yield Reply(ids, None, False)

    monkeypatch.setattr(PlacedModel, "replies", replies)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate.main([str(run), "--prompt", "[b]", "--max-tokens", "20"]) == 0
    assert capsys.readouterr().out == "[b]東\\x1b[2J京\n"


@pytest.mark.slow
def test_a_file_of_prompts_gives_a_line_for_each_in_order_on_any_mesh(run, tmp_path, capsys):
    texts = ["né", PROMPT, "a", "né"]
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": text, "answer": 4} for text in texts])
    assert generate.main([str(run), "--prompts", str(path), "--max-tokens", "9", "--json", "--mesh", "dp=2,tp=2"]) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [bytes(it["prompt_ids"]).decode() for it in results] == texts and results[0]["ids"] != results[3]["ids"]
    assert results[0] == generate.generate(run, "né", max_tokens=9)
    (lines := tmp_path / "prompts.txt").write_text("\r\n".join(texts))
    assert generate.generate(run, prompts=lines, max_tokens=9, batch=1) == results


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"text": "a"}, "line 2: no prompt or messages"),
        ({"prompt": [{"role": "assistant", "content": "a"}]}, "line 2: prompt must end in a message"),
        ({"prompt_ids": [900]}, "line 2 has the token 900"),
    ],
)
def test_a_bad_prompt_is_named(run, tmp_path, capsys, row, named):
    assert generate.main([str(run), "--prompts", str(write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}, row]))]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt", "\udcff"], "not valid Unicode"),
        (["--temperature", "nan"], "--temperature"),
        (["--top-p", "0"], "--top-p"),
        (["--top-k", "0"], "--top-k"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--step", "5"], "It has those of steps 1"),
    ],
)
def test_bad_input_is_named(run, capsys, arguments, named):
    assert generate.main([str(run), "--prompt", "hi", *arguments]) == 2
    printed = capsys.readouterr()
    assert named in printed.err and not printed.out
