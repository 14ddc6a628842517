"""The gradients of the objectives for post-training, against plain PyTorch, on one device and on five axes."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from jaxtrain.data import load_tokenizer
from jaxtrain.engine.running.preparing import Surroundings, prepared_alone
from jaxtrain.engine.verification import answer, compare
from jaxtrain.objectives import reward
from jaxtrain.step.program import StepProgram
from tests.layouts import awkward_batch, place_weights, random_weights, reader, small_config
from tests.objectives.own import in_torch
from tests.parallel.test_dpo import packed_pairs

LAYOUTS = [
    ("dp=1", ""),
    ("dp=2,tp=2,cp=2,pp=2,ep=2", "model.experts=4 model.balance_loss=0 parallel.zero=3"),
    ("dp=2,tp=2", "lora.rank=2"),
]
BETA = 0.3


def of_targets(batch, log_probs):
    """And where there are any."""
    targets = torch.tensor(batch["targets"])
    return log_probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0], targets >= 0


def documents(batch, log_probs):
    """Each one's log-ratio to the reference, its labels and its first weight."""
    own, is_labelled = of_targets(batch, log_probs)
    for row, segments in enumerate(batch["segments"]):
        for places in (segments == number for number in range(1, segments.max() + 1)):
            ratio = (own * is_labelled)[row, places].sum() - batch["reference"][row, places][0]
            yield ratio, is_labelled[row, places].sum(), batch["token_weights"][row, places][0]


def pair_losses(kind, batch, log_probs):
    each = list(documents(batch, log_probs))
    for (chosen, chosen_length, weight), (rejected, rejected_length, _) in zip(each[::2], each[1::2], strict=True):
        if kind == "ipo":
            yield weight * (chosen / chosen_length - rejected / rejected_length - 1 / (2 * BETA)) ** 2
        else:
            yield weight * (1 - torch.sigmoid(BETA * chosen) + torch.sigmoid(BETA * rejected))


def unpaired_losses(batch, log_probs):
    for ratio, _, weight in documents(batch, log_probs):
        yield abs(weight) * (1 - torch.sigmoid(BETA * ratio) if weight > 0 else torch.sigmoid(BETA * ratio))


def assert_matches(config, batch, loss, weights=None, own_loss=False):
    program, weights = StepProgram(config, weighted="token_weights" in batch), weights or random_weights(config)
    found = answer(program, place_weights(program, weights), reader(batch), len(batch["inputs"]))
    expected = in_torch(config, weights, batch, loss)
    expected = dataclasses.replace(expected, loss=found.loss) if own_loss else expected
    verification = compare(str(config.mesh), found, expected)
    assert verification.ok, str(verification)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "more"), LAYOUTS)
@pytest.mark.parametrize("kind", ["ipo", "apo_zero", "unpaired"])
@pytest.mark.sampled(every=4)
def test_preferences(kind, mesh, more):
    objective = "train.objective=apo_unpaired" if kind == "unpaired" else f"train.objective=dpo train.dpo_loss={kind}"
    config = small_config(mesh, f"{objective} train.dpo_beta={BETA} {more}")
    batch = packed_pairs(config)
    batch["reference"] = -2.5 - 0.5 * batch["segments"]
    by_segment = [1, 2, -1, -0.5, 1, 1, -1] if kind == "unpaired" else [1, 2, 2, 1, 1, 0.5, 0.5]
    batch["token_weights"] = np.array(by_segment)[batch["segments"]]
    losses = unpaired_losses if kind == "unpaired" else functools.partial(pair_losses, kind)
    assert_matches(config, batch, lambda batch, it, _: torch.stack(list(losses(batch, it))).mean(), own_loss=True)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "more"), LAYOUTS)
@pytest.mark.parametrize("share", [0.7, 0])
@pytest.mark.sampled(every=3)
def test_token_weights_alone_and_with_a_teacher(share, mesh, more):
    objective = f"train.objective=distill distill.top_k=5 distill.weight={share}" if share else ""
    config, random = small_config(mesh, f"{objective} {more}"), np.random.default_rng(0)
    batch = awkward_batch(config) | {"token_weights": random.integers(-2, 4, (8, 16)) / 2}
    teacher = torch.tensor(random.normal(size=(8, 16, 67))).log_softmax(-1).topk(5)
    batch |= {"students": teacher.indices.numpy(), "teachers": teacher.values.numpy()}

    def loss(batch, log_probs, _):
        own, is_labelled = of_targets(batch, log_probs)
        shares = teacher.values.exp() / teacher.values.exp().sum(-1, keepdim=True)
        losses = -share * (shares * log_probs.gather(-1, teacher.indices)).sum(-1) - (1 - share) * own
        return (torch.tensor(batch["token_weights"]) * losses)[is_labelled].mean()

    assert_matches(config, batch, loss)


@reward
def likes_low_ids(row, reply):
    return row["bonus"] * sum(map(ord, reply)) % 7


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "more"), LAYOUTS)
@pytest.mark.sampled(every=3)
def test_grpo_on_its_own_samples(mesh, more):
    keys = "grpo.reward=likes_low_ids grpo.group=4 grpo.max_tokens=9 grpo.temperature=0.8 grpo.kl=0.3 grpo.clip=0.1"
    config, random = small_config(mesh, f"train.objective=grpo {keys} {more}"), np.random.default_rng(0)
    segments = (np.arange(16) < np.repeat([3, 8], 4)[:, None]).astype(int)
    asked = {"inputs": random.integers(0, 67, (2, 16)).repeat(4, 0) * segments, "segments": segments}
    asked["fields"] = np.array([{"bonus": 1}] * 4 + [{"bonus": 2}] * 4)
    program, weights, codec = StepProgram(config), random_weights(config), load_tokenizer("bytes")
    batch = prepared_alone(program, place_weights(program, weights), reader(asked), 8, Surroundings(codec, range(8)))(
        0, 8
    )
    replies = [[token for token in row if token >= 8] for row in batch["targets"]]
    rewards = torch.tensor([likes_low_ids(*it) for it in zip(asked["fields"], map(codec.decode, replies), strict=True)])
    rewards = rewards.reshape(2, 4).double()
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).reshape(8, 1)
    np.testing.assert_allclose(batch["reference"], batch["sampled"], atol=1e-4)
    # As if the policy had moved, so that the clipping and the divergence both count.
    batch |= {name: batch[name] + 0.2 * random.normal(size=(8, 16)) for name in ("sampled", "reference")}

    def loss(batch, log_probs, _):
        own, is_labelled = of_targets(batch, (log_probs / 0.8).log_softmax(-1))
        ratio, gap = (own - torch.tensor(batch["sampled"])).exp(), torch.tensor(batch["reference"]) - own
        losses = -torch.min(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages) + 0.3 * ratio * (
            gap.exp() - gap - 1
        )
        return losses[is_labelled].mean()

    assert_matches(config, batch, loss, weights, own_loss=True)
