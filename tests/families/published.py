"""Ways to hold a model to `transformers`."""

import jax
import numpy as np
import torch

from jaxtrain.engine.verification import Answer, answer, compare
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import Bench
from tests.huggingface_models import gradients_of
from tests.layouts import awkward_batch, place_weights, reader
from tests.sampled import logits_of


def their_loss(reference, batch):
    """Each document of the packed rows runs by itself. The gradients stay on `reference`."""
    reference.zero_grad()
    total, labelled = 0.0, (batch["targets"] >= 0).sum()
    for row, segments in enumerate(batch["segments"]):
        for document in set(segments) - {0}:
            inputs, targets = (torch.tensor(batch[key][row, segments == document]) for key in ("inputs", "targets"))
            logits = reference(inputs[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").double() / labelled
    total.backward()
    return total.item()


def their_answer(reference, model, batch):
    loss = their_loss(reference, batch)
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), torch.inf).item()
    return Answer(loss, norm, gradients_of(reference, model))


def stored_weights(model):
    stored = StoredModel(model)
    return {name: stored.read(name) for name in blueprint_of(model).weights}


def assert_logits_match(reference, model, weights, length=24):
    ids = np.random.default_rng(0).integers(0, 257, (2, length))
    with torch.no_grad():
        expected = reference(torch.tensor(ids)).logits.numpy()
    np.testing.assert_allclose(logits_of(model, weights, ids), expected, rtol=0, atol=1e-4)


def save_changed_weights(source, run, *settings):
    """A run's checkpoint without the wait for a compiled step."""
    bench = Bench(f"model.init_from={source}", "data.seq_len=16", *settings, shape=())
    changed = {name: 1.1 * weight for name, weight in stored_weights(bench.config.model).items()}
    state = jax.tree.map(
        lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), bench.program.abstract_state()
    )
    with bench.open(run) as opened:
        opened.save(state._replace(weights=place_weights(bench.program, changed)), bench.progress(1))


def assert_gradients_match(config, reference, load=None):
    program, batch = StepProgram(config), awkward_batch(config)
    weights = load(program) if load else place_weights(program, stored_weights(config.model))
    found = answer(program, weights, reader(batch), config.train.global_batch)
    verification = compare(str(config.mesh), found, their_answer(reference, config.model, batch))
    assert verification.ok, str(verification)
