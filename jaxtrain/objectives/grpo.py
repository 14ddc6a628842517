"""Group relative policy optimisation: samples a group of replies to each prompt, and learns from the better ones.

The loss is TRL's default one, with the sampler as the old policy. A step trains once on its own samples, so the
clipping only bounds what rounding makes of their ratio.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxtrain.objectives import Arrays, Column, LiveModel, Objective, ReadRows, Section, register, rewards
from jaxtrain.objectives.objective import Reply
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Length, NonNegative, Positive

# Added to a group's standard deviation.
LEAST_SPREAD = 1e-4
SHOWN_CHARACTERS = 1000
HELD_OUT_AT_ONCE = 4096


class GRPOSettings(Section):
    """With `train.objective=grpo`: see [GRPO](tuning.md#grpo)."""

    reward: str = "exact_match"
    """`exact_match`, `last_number`, or the name of your own function."""
    group: Annotated[Length, Field(ge=2)] = 8
    """Replies to each prompt. `train.global_batch` counts replies, so this must divide it."""
    max_tokens: Length = 256
    """Of a reply."""
    temperature: Positive = 1.0
    """Of the sampling, and of the policy that is trained."""
    clip: Positive = 0.2
    """How far from 1 a token's ratio to the sampler's probability may be, and still count."""
    kl: NonNegative = 0.0
    """Weight of the divergence from the run's first weights, which the run then keeps."""
    reward_timeout_s: Positive = 60.0
    """The longest that one call of the reward function may take."""


@register
class GRPO(Objective):
    name = "grpo"
    settings = GRPOSettings
    rows = "prompts"
    on_policy = True

    def __init__(self, config: Config, options: Any = None) -> None:
        super().__init__(config, options)
        self._reward = rewards.find_reward(options.reward)
        self.repeats, self.reply_tokens, self.temperature = options.group, options.max_tokens, options.temperature
        self.keeps_reference, self.forwards = bool(options.kl), 1 + bool(options.kl)
        self.columns = dict.fromkeys(["advantage", "sampled", *["reference"] * self.keeps_reference], Column())

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        if rewards.is_built_in(self._reward):
            self._reward(fields, "")

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        group, asked = self.options.group, read(0, model.rows)
        prompts = _prompts_in(asked)
        replies = [it for each in model.sample(prompts[::group], group, self.temperature) for it in each]
        by_group = self._rewards(asked["fields"], replies, model).reshape(-1, group)
        spread = by_group.std(1, ddof=1, keepdims=True)
        advantages = ((by_group - by_group.mean(1, keepdims=True)) / (spread + LEAST_SPREAD)).ravel()
        rows = _answered(prompts, replies, self.config.data.seq_len)
        rows["advantage"] = advantages[:, None] * rows["segments"]

        def read_answered(start: int, stop: int) -> dict[str, np.ndarray]:
            return {name: column[start:stop] for name, column in rows.items()}

        if self.keeps_reference:
            rows["reference"] = np.concatenate(list(model.score(read_answered, reference=True)))
            gaps = (rows["reference"] - rows["sampled"])[rows["targets"] >= 0].astype(np.float64)
            model.log(kl=float(np.mean(np.expm1(gaps) - gaps)))
        first = int(spread.argmax()) * group
        shown = [first + pick(by_group[first // group]) for pick in (np.argmax, np.argmin)]
        examples = [
            _example(model.decode(prompts[it]), replies[it].text, by_group.flat[it]) for it in dict.fromkeys(shown)
        ]
        model.log(**_figures(by_group, replies), tied_groups=float(np.mean(spread == 0)), replies=examples)
        return read_answered

    def evaluate(self, read: ReadRows, model: LiveModel) -> dict[str, float]:
        """Of the likeliest reply to each prompt."""
        given, replies = [], []
        for start in range(0, model.rows, HELD_OUT_AT_ONCE):
            asked = read(start, min(start + HELD_OUT_AT_ONCE, model.rows))
            given += list(asked["fields"])
            replies += [reply for (reply,) in model.sample(_prompts_in(asked), 1, 0)]
        return _figures(self._rewards(given, replies, model), replies)

    def token_loss(self, log_prob: Array, log_z: Array, token: Arrays) -> Array:
        clip, ratio, advantage = self.options.clip, jnp.exp(log_prob - token["sampled"]), token["advantage"]
        loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage)
        if not self.keeps_reference:
            return loss
        gap = token["reference"] - log_prob
        return loss + self.options.kl * ratio * (jnp.expm1(gap) - gap)

    def _rewards(self, fields: Any, replies: Sequence[Reply], model: LiveModel) -> np.ndarray:
        def of_reply(index: int) -> float:
            value: Any = self._reward(dict(fields[index]), replies[index].text)
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise ValueError(f"it returned {value!r:.80}, and must return a finite number")
            return float(value)

        name = f"the reward function {self.options.reward}"
        return np.array(model.share_out(name, of_reply, len(replies), self.options.reward_timeout_s))


def _prompts_in(rows: Mapping[str, np.ndarray]) -> list[list[int]]:
    return [ids[segments > 0].tolist() for ids, segments in zip(rows["inputs"], rows["segments"], strict=True)]


def _answered(prompts: list[list[int]], replies: list[Reply], length: int) -> dict[str, np.ndarray]:
    """A row for each reply, which alone has labels."""
    inputs, segments = np.zeros((2, len(replies), length), np.int32)
    targets, sampled = np.full(inputs.shape, -100, np.int32), np.zeros(inputs.shape, np.float32)
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        first, stop = len(prompt) - 1, len(prompt) + len(reply.ids) - 1
        inputs[row, :stop], segments[row, :stop] = [*prompt, *reply.ids[:-1]], 1
        targets[row, first:stop], sampled[row, first:stop] = reply.ids, reply.log_probs
    positions = np.arange(length, dtype=np.int32) * segments
    return {"inputs": inputs, "targets": targets, "positions": positions, "segments": segments, "sampled": sampled}


def _figures(given: np.ndarray, replies: Sequence[Reply]) -> dict[str, float]:
    lengths, cut_off = [len(it.ids) for it in replies], [not it.finished for it in replies]
    return {"reward": float(given.mean()), "reply_length": float(np.mean(lengths)), "cut_off": float(np.mean(cut_off))}


def _example(prompt: str, reply: str, given: float) -> dict[str, Any]:
    return {"prompt": prompt[-SHOWN_CHARACTERS:], "reply": reply[:SHOWN_CHARACTERS], "reward": float(given)}
