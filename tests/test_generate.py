import json
import sys

import numpy as np
import pytest
import torch

from jaxtrain import generate
from jaxtrain.engine import sampling
from jaxtrain.engine.sampling import Sampler
from jaxtrain.huggingface.configs.generation import Decoding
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
    monkeypatch.setattr(sampling, "continue_ids", lambda *arguments: iter("東\x1b[2J京".encode()))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate.main([str(run), "--prompt", "[b]", "--max-tokens", "20"]) == 0
    assert capsys.readouterr().out == "[b]東\\x1b[2J京\n"


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (1, None, 1, [0.1, 0.6, 0.3]),
        (0.5, None, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 2, 1, [0, 2 / 3, 1 / 3]),
        (1, None, 0.7, [0, 2 / 3, 1 / 3]),
        (1, None, 0.5, [0, 1, 0]),
        (1e-30, None, 1, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(temperature, top_k, top_p, shares):
    sampler = Sampler(Decoding(temperature, top_k, top_p), np.random.default_rng(0))
    drawn = np.bincount([sampler.draw(np.log([0.1, 0.6, 0.3]) + 1000) for _ in range(2000)], minlength=3) / 2000
    np.testing.assert_allclose(drawn, shares, atol=0.03)
    assert (drawn == 0).tolist() == [share == 0 for share in shares]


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
