"""A teacher's scores: what they are, and how they are kept."""

import shutil
import types

import jax
import numpy as np
import pytest
import torch

from jaxtrain.config import load_config, resolve
from jaxtrain.data import load_tokenizer, open_training_data
from jaxtrain.engine.loop import train
from jaxtrain.engine.teaching.scoring import Scoring
from jaxtrain.engine.teaching.teacher import StoredTeacher
from jaxtrain.errors import InputError
from jaxtrain.job.team import ALONE
from jaxtrain.objectives.registry import objective_of
from tests.data.helpers import write_tokenizer
from tests.huggingface_models import save_model
from tests.training import SMALL, column, write_text


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family than the student, with rows that pad its vocabulary."""
    folder = tmp_path_factory.mktemp("teacher")
    reference = save_model(folder, "gemma2", vocab_size=300)
    load_tokenizer("bytes").save(folder)
    return folder, reference


def config_for(teacher, tmp_path, *settings, mesh="dp=1"):
    own = f"train.objective=distill distill.teacher={teacher[0]} distill.top_k=5 distill.cache={tmp_path}/scores"
    text = f"data.train={write_text(tmp_path / 'a.jsonl')}"
    return resolve(load_config(*SMALL, "model.layers=1", *own.split(), text, *settings, mesh=mesh))


def scored(config, said, before_batch=lambda: None):
    data = open_training_data(config)
    scoring = Scoring(objective_of(config).teacher, config, data.tokenizer, ALONE, said.append)
    scoring.complete(lambda: data.rows_to_come(1, data.start()), jax.devices()[: config.mesh.devices], before_batch)
    return scoring.store, data.plan(1, data.start()).read(0, 8)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "precision", "gap"), [("tp=2,cp=2,pp=2", "fp32", 1e-4), ("dp=1", "bf16", 0.2)])
@pytest.mark.sampled(every=2)
def test_the_scores_are_the_teachers_top_k(teacher, tmp_path, mesh, precision, gap):
    store, rows = scored(config_for(teacher, tmp_path, f"train.precision={precision}", mesh=mesh), [])
    (ids, log_probs), is_labelled = store.read(rows), rows["targets"] >= 0
    assert store.bytes_a_token == 5 * (6 if precision == "fp32" else 4)
    for row, segments in enumerate(rows["segments"]):
        for places in (segments == number for number in set(segments) - {0}):
            theirs = teacher[1](torch.tensor(rows["inputs"][row, places])[None]).logits[0].log_softmax(-1).detach()
            theirs, own = theirs[is_labelled[row, places]], places & is_labelled[row]
            np.testing.assert_allclose(log_probs[row, own], theirs[:, :257].topk(5).values, atol=gap)
            np.testing.assert_allclose(
                log_probs[row, own], theirs.gather(1, torch.tensor(ids[row, own]).long()), atol=gap
            )


@pytest.mark.slow
def test_a_pass_goes_on_where_it_stopped_and_later_runs_use_its_scores(teacher, tmp_path, monkeypatch):
    config, said, calls = config_for(teacher, tmp_path), [], iter(range(6 + 2))
    with pytest.raises(StopIteration):
        scored(config, said, lambda: next(calls))
    store, rows = scored(config, said)
    assert ["48 rows" in said[0], "32 rows" in said[1]] == [True, True]

    expected = store.read(rows)
    first_row = expected[1][0, rows["targets"][0] >= 0].tobytes()
    (block,) = (it for it in store.folder.iterdir() if first_row in it.read_bytes())
    content = bytearray(block.read_bytes())
    content[content.index(first_row)] ^= 1
    block.write_bytes(content)
    with pytest.raises(OSError, match="is damaged"):
        store.read(rows)
    block.write_bytes(content)
    np.testing.assert_allclose(scored(config, said)[0].read(rows), expected, atol=1e-6)
    assert "1 file" in said[2] and "16 rows" in said[3]

    monkeypatch.setattr(StoredTeacher, "on_devices", None)
    moved = shutil.copytree(teacher[0], tmp_path / "moved")
    run = train(config_for([moved], tmp_path, "optimizer.lr=0.02", "train.steps=5"), tmp_path / "run", quiet=True)
    assert column(run.out, "objective")[-1] < column(run.out, "objective")[0] - 0.1


def test_another_tokenizer_and_a_full_disk_are_refused(teacher, tmp_path, monkeypatch):
    write_tokenizer(other := shutil.copytree(teacher[0], tmp_path / "other"))
    with pytest.raises(InputError, match=r"its tokenizer gives .* another meaning"):
        train(config_for([other], tmp_path), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"need .* KiB more in .* Set distill\.cache"):
        scored(config_for(teacher, tmp_path), [])
