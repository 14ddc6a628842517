"""DPO against a plain PyTorch version, and as a run that resumes."""

import json

import numpy as np
import pytest
import torch

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.preparing import reading_from
from jaxtrain.engine.verification import Answer, compare
from jaxtrain.errors import InputError
from jaxtrain.files.storage.folder import Folder
from jaxtrain.files.writing.run_files import REFERENCE
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, place_weights, placed, random_weights, small_config
from tests.reference_model import as_tensors, llama_logits, with_tensors


def packed_pairs(config):
    """Rows of zero to three pairs of uneven lengths, each with a reference margin of its own."""
    draw, shape = np.random.default_rng(0), (config.train.global_batch, config.data.seq_len)
    batch = {key: draw.integers(config.model.vocab, size=shape) for key in ("inputs", "targets")}
    batch |= {"positions": np.zeros(shape, int), "segments": np.zeros(shape, int), "reference": np.zeros(shape)}
    for row in range(shape[0]):
        start, references = 0, draw.normal(size=3) * 3
        for side in range(2 * ((row + 1) % 4)):
            span = np.s_[row, start : start + (length := draw.integers(2, shape[1] // 6 + 1))]
            batch["segments"][span], batch["positions"][span] = side + 1, np.arange(length)
            batch["reference"][span] = references[side // 2]
            start += length
    batch["targets"][batch["positions"] == 0] = -100
    return batch


def plain_dpo(config, weights, batch):
    tensors, batch = as_tensors(weights), with_tensors(batch)
    logits, _ = llama_logits(config.model, tensors, batch)
    picked = logits.log_softmax(-1).gather(-1, batch["targets"].clamp(min=0)[..., None])[..., 0]
    rewards = []
    for scores, segments, reference in zip(
        picked * (batch["targets"] >= 0), batch["segments"], batch["reference"], strict=True
    ):
        for chosen in range(1, segments.max(), 2):
            margin = scores[segments == chosen].sum() - scores[segments == chosen + 1].sum()
            rewards.append(config.train.dpo_beta * (margin - reference[segments == chosen][0]))
    rewards = torch.stack(rewards)
    loss = -torch.nn.functional.logsigmoid(rewards).mean()
    loss.backward()
    gradients = {name: 0 * weights[name] if t.grad is None else t.grad.numpy() for name, t in tensors.items()}
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    return Answer(loss.item(), norm, gradients), rewards.detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "more"),
    [
        ("dp=1", "data.packing=false"),
        ("dp=2,tp=2,cp=2,pp=2,ep=2", "model.experts=4 model.balance_loss=0 model.router_z_loss=0 parallel.zero=3"),
    ],
)
def test_the_gradient_is_that_of_plain_dpo(mesh, more):
    config = small_config(mesh, f"train.objective=dpo train.dpo_beta=0.3 model.layers=2 {more}")
    program, batch, weights = StepProgram(config), packed_pairs(config), random_weights(config)
    expected, rewards = plain_dpo(config, weights, batch)
    found = compare(mesh, answer_of(program, batch, weights), expected)
    assert found.ok, str(found)
    reports = program.gradients(place_weights(program, weights), placed(program, batch))[1]["means"]
    assert reports["margin"] == pytest.approx(rewards.mean(), abs=1e-5)
    assert reports["accuracy"] == pytest.approx((rewards > 0).mean())


@pytest.mark.slow
def test_a_run_starts_level_with_its_reference_and_resumes_on_another_mesh(tmp_path):
    pairs = [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad" + "!" * (n % 3)} for n in range(40)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    common = [f"data.train={data}", "model.layers=1", "data.seq_len=64", "data.holdout=0.2", "train.global_batch=4"]
    common += ["train.objective=dpo", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]

    def run(name, mesh, steps):
        train(load_config(*common, f"mesh={mesh}", f"train.steps={steps}"), tmp_path / name, quiet=True)
        return [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    whole = run("whole", "dp=1", 4)
    assert (whole[0]["loss"], whole[0]["margin"]) == pytest.approx((np.log(2), 0), abs=1e-5)
    assert whole[-1]["accuracy"] == 1
    run("parts", "dp=1", 2)
    assert [row["loss"] for row in run("parts", "dp=2,cp=2", 4)] == pytest.approx(
        [row["loss"] for row in whole], abs=1e-4
    )
    (tmp_path / "parts" / REFERENCE).unlink()
    with pytest.raises(InputError, match="first weights, cannot be read"):
        run("parts", "dp=1", 5)


def test_no_flipped_bit_in_the_references_scores_is_trained_on(tmp_path):
    np.savez(tmp_path / REFERENCE, margins=np.arange(5.0), starts=np.array([0, 2, 3]))
    whole = (tmp_path / REFERENCE).read_bytes()
    for at in range(len(whole)):
        (tmp_path / REFERENCE).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            margins, starts = reading_from(Folder(tmp_path))(("margins", "starts"), None)
        except InputError as error:
            assert "checkpoint.load=" in str(error)
        else:
            assert (margins.tolist(), starts.tolist()) == ([0, 1, 2, 3, 4], [0, 2, 3])
