import json
import math

import pytest
import torch

from jaxtrain import evaluate
from jaxtrain.config import load_config, resolve
from jaxtrain.step.evaluation import rows_per_batch
from tests.data.helpers import write_rows
from tests.engine.saved_runs import Bench, logged, run_train, write_documents
from tests.huggingface_models import save_model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that leaves its imported weights alone, and for each source the loss and labels by transformers."""
    folder = tmp_path_factory.mktemp("evaluate")
    reference, expected = save_model(folder / "source"), {}
    for name, count in (("one", 23), ("two", 1)):
        documents = [torch.tensor([ids]) for ids in write_documents(folder / f"{name}.jsonl", count, seed=count)]
        labels = sum(ids.numel() - 1 for ids in documents)
        total = sum(reference(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
        expected[name] = (total / labels, labels)
    settings = ("data.train=synthetic", "data.seq_len=16", "train.global_batch=4", "train.steps=1", "optimizer.lr=0")
    held_out = f"data.eval={{one: {folder}/one.jsonl, two: {folder}/two.jsonl}}"
    assert run_train(folder / "run", f"model.init_from={folder}/source", held_out, *settings) == 0
    (folder / "source").rename(folder / "gone")
    return folder, expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [["data.packing=false"], ["--mesh", "dp=3,tp=2"], ["--mesh", "pp=2,cp=2", "train.micro_batch=1"]], ids=str
)
def test_every_token_counts_once_on_any_mesh(trained, capsys, layout):
    folder, expected = trained
    capsys.readouterr()
    assert evaluate.main([str(folder / "run"), *layout, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    for name, (loss, labels) in expected.items():
        assert result["sources"][name]["tokens"] == labels
        assert result["sources"][name]["loss"] == pytest.approx(loss, abs=1e-5)
        assert result["sources"][name]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert result["tokens"] == sum(labels for _, labels in expected.values())
    assert result["loss"] == pytest.approx(sum(map(math.prod, expected.values())) / result["tokens"], abs=1e-5)


@pytest.mark.slow
def test_the_run_logs_the_same_loss_and_other_data_can_be_named(trained, capsys):
    folder, expected = trained
    assert logged(folder / "run", "eval/one/loss") == [pytest.approx(expected["one"][0], abs=1e-5)]
    capsys.readouterr()
    assert evaluate.main([str(folder / "run"), "--step", "1", f"data.eval={folder}/two.jsonl"]) == 0
    name, loss, _, tokens = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, float(loss), int(tokens)) == ("eval", pytest.approx(expected["two"][0], abs=1e-4), expected["two"][1])


@pytest.mark.slow
def test_a_folder_is_measured_on_the_chosen_answers_of_long_pairs(tmp_path, capsys):
    reference = save_model(tmp_path / "model", max_position_embeddings=512)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "q" * 100, "chosen": "ab", "rejected": "c"}])
    arguments = [str(tmp_path / "model"), f"data.eval={pairs}", "--mesh", "dp=1", "--json"]
    assert evaluate.main(arguments) == 2
    assert "data.tokenizer=bytes" in capsys.readouterr().err
    assert evaluate.main([*arguments, "data.tokenizer=bytes"]) == 0
    ids = torch.tensor([[*b"q" * 100, *b"ab", 256]])
    expected = reference(ids, labels=torch.where(torch.arange(103) < 100, -100, ids)).loss.item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "data.eval=held_out.jsonl"),
        (["--step", "7"], "It has those of steps 1"),
        (["data.eval=nowhere.jsonl"], "nowhere.jsonl"),
        (["data.evl=x"], "Did you mean"),
        (["data.eval=synthetic", "model.layers=1"], "model.layers cannot be set"),
        (["data.eval=synthetic", "optimizer.lr=1"], "optimizer.lr cannot be set"),
        (["data.eval=synthetic", "--mesh", "tp=3"], "tp=2 would work"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, named):
    Bench().save(tmp_path, 1)
    assert evaluate.main([str(tmp_path), *arguments]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(("mesh", "schedule", "rows"), [("dp=8", "1f1b", 8), ("dp=2,pp=4", "interleaved", 32)])
def test_a_large_training_batch_does_not_pad_the_evaluation(mesh, schedule, rows):
    config = resolve(load_config("model.preset=llama3-8b", f"parallel.schedule={schedule}", mesh=mesh))
    assert rows_per_batch(config) == rows
