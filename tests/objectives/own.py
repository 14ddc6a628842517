"""The example objective, with its formula written a second time for any array library."""

import runpy
from pathlib import Path

import numpy as np

from jaxtrain.engine.running.preparing import prepared_alone
from jaxtrain.engine.verification import Answer, answer, compare
from jaxtrain.families.registry import blueprint_of
from jaxtrain.step.program import StepProgram
from tests.layouts import awkward_batch, merged, place_weights, random_weights, reader
from tests.reference_model import LOGITS, as_tensors, with_tensors

EXAMPLE = Path(__file__).parents[2] / "examples/tilted.py"
Tilted = runpy.run_path(str(EXAMPLE))["Tilted"]
TILTED = "train.objective=tilted tilted.tilt=0.7"


def tilted_loss(batch, log_probs, fixed):
    """A document at a time. `fixed` is `log_probs` as plain numbers, since the weights carry no gradient."""
    total, weight_sum = 0, 0
    for row, targets in enumerate(batch["targets"]):
        for document in np.unique(batch["segments"][row, targets >= 0]):
            places = np.flatnonzero((batch["segments"][row] == document) & (targets >= 0))
            weight = float(np.exp(-0.7 * fixed[row, places, targets[places]].mean()))
            weight_sum += weight * len(places)
            for place in places:
                repeats = int((targets == targets[place]).sum())
                total -= weight * log_probs[row, place, targets[place]] / repeats**0.5
    return total / weight_sum


def as_answer(batch, fixed, gradients):
    cross_entropy = -np.take_along_axis(fixed, batch["targets"].clip(0)[..., None], -1)[batch["targets"] >= 0].mean()
    return Answer(cross_entropy, np.sqrt(sum((it**2).sum() for it in gradients.values())), gradients)


def in_torch(config, weights, batch, loss=tilted_loss):
    tensors = as_tensors(weights)
    logits, reports = LOGITS[config.model.family](config.model, merged(config, tensors), with_tensors(batch))
    fixed = (log_probs := logits.log_softmax(-1)).detach().numpy()
    (loss(batch, log_probs, fixed) + sum(report["extra_loss"] for report in reports)).backward()
    trained = blueprint_of(config.model, config.tuning).trained
    return as_answer(batch, fixed, {name: tensors[name].grad.numpy() for name in trained})


def assert_objective_matches(config, reference=in_torch, batch=None):
    program, batch, weights = StepProgram(config), batch or awkward_batch(config), random_weights(config)
    placed, rows = place_weights(program, weights), len(batch["inputs"])
    found = answer(program, placed, prepared_alone(program, placed, reader(batch), rows), rows)
    verification = compare(str(config.mesh), found, reference(config, weights, batch))
    assert verification.ok, str(verification)
