"""jaxtrain, and the plain model that its layouts are compared with, against `transformers` on PyTorch."""

import json

import pytest
import torch

from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config, resolve
from jaxtrain.data import open_training_data
from jaxtrain.engine.verification import Answer, answer, compare
from jaxtrain.step.program import StepProgram
from tests.huggingface_models import gradients_of, save_model, to_ours
from tests.reference_model import reference_answer

PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


def prepare(folder, family, mesh="dp=1", **changes):
    """A saved model, four rows of unequal length in a JSON Lines file, and what transformers makes of them."""
    model = save_model(folder / "model", family, **changes)
    ids = torch.randint(257, (4, 32), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([32, 3, 17, 26])
    real = torch.arange(32) < lengths[:, None]
    labels = torch.where(real & (ids % 5 > 0), ids, -100)
    rows = [
        {"input_ids": i[:n].tolist(), "labels": t[:n].tolist()} for i, t, n in zip(ids, labels, lengths, strict=True)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model": {"init_from": str(folder / "model"), "balance_loss": 0},
        "data": {"train": str(folder / "rows.jsonl"), "seq_len": 32, "packing": False},
        "train": {"global_batch": 4},
    }
    config = resolve(load_config(settings, mesh=mesh))
    loss = model(input_ids=ids, attention_mask=real, labels=labels).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()
    data = open_training_data(config)
    return config, model, data.plan(1, data.start()), Answer(loss.item(), norm, gradients_of(model, config.model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "changes"),
    [("llama", "dp=1", {}), ("llama", "dp=2,tp=4", {"tie_word_embeddings": True}), ("mixtral", "ep=2", {})],
)
def test_loss_and_gradients_match(tmp_path, family, mesh, changes):
    config, _, batch, expected = prepare(tmp_path, family, mesh, **changes)
    program = StepProgram(config)
    verification = compare(mesh, answer(program, import_weights(program), batch.read, 4), expected)
    assert verification.ok, str(verification)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
def test_the_plain_model_matches(tmp_path, family):
    config, model, batch, expected = prepare(tmp_path, family, **PLAIN_ROPE)
    weights = to_ours(model.state_dict(), config.model)
    rows = {key: value.astype("int64") for key, value in batch.read(0, 4).items()}
    verification = compare("plain", reference_answer(config.model, weights, rows), expected)
    assert verification.ok, str(verification)
