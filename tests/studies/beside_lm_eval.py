"""Task scores beside lm-eval's on the export. `make test-lm-eval` runs this, and downloads SmolLM2-135M."""

import json
import random

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM

from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.engine.running import examining

pytestmark = pytest.mark.timeout(1800)
ANIMALS = ["cat", "giraffe", "ant", "café owner", "blue whale", "dog"]


def questions():
    rng = random.Random(0)
    pairs = [(rng.randint(1, 30), rng.randint(1, 30)) for _ in range(40)]
    sums = [{"prompt": f"2 + 2 = 4\n7 + 5 = 12\n{a} + {b} =", "answer": str(a + b)} for a, b in pairs]
    picks = []
    for _ in range(40):
        choices, right = rng.sample(ANIMALS, rng.randint(2, 4)), rng.randrange(2)
        picks.append(
            {"prompt": f"We met a {choices[right]} and a bird. The first was a", "choices": choices, "answer": right}
        )
    return {"sums": sums, "picks": picks}


def lm_eval_task(name, path):
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}}
    task |= {"test_split": "test", "doc_to_text": "prompt", "doc_to_target": "answer"}
    if name == "picks":
        return task | {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    stripped = {"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
    return task | {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 16}, "filter_list": [stripped]}


def test_the_scores_of_a_fine_tune_are_lm_evals(tmp_path, monkeypatch):
    files = {name: tmp_path / f"{name}.jsonl" for name in questions()}
    for name, rows in questions().items():
        files[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours, score = [], examining.choice_log_probabilities
    monkeypatch.setattr(examining, "choice_log_probabilities", lambda *given: ours.append(score(*given)) or ours[-1])
    settings = "model.init_from=HuggingFaceTB/SmolLM2-135M data.train=python-source data.seq_len=128 train.steps=2"
    more = "train.global_batch=2", "lora.rank=4", "optimizer.lr=1e-3", {"train": {"tasks": files}}
    summary = train(load_config(*settings.split(), *more, mesh="dp=2"), tmp_path / "run")
    convert(summary.out, tmp_path / "export")
    model = HFLM(str(tmp_path / "export"), device="cpu", dtype="float32", batch_size=8)
    theirs = lm_eval.simple_evaluate(model, tasks=[lm_eval_task(*it) for it in files.items()], bootstrap_iters=0)
    results = theirs["results"]
    print(summary.eval, results)
    assert summary.eval == {
        "sums": {"exact_match": pytest.approx(results["sums"]["exact_match,none"])},
        "picks": pytest.approx(
            {"accuracy": results["picks"]["acc,none"], "accuracy_norm": results["picks"]["acc_norm,none"]}
        ),
    }
    assert 0 < summary.eval["sums"]["exact_match"] < 1
    samples = sorted(theirs["samples"]["picks"], key=lambda it: it["doc_id"])
    np.testing.assert_allclose(ours[-1], [it[0] for each in samples for it in each["filtered_resps"]], atol=1e-3)
