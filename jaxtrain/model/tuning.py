"""The blueprint of a model of which only a part trains: some weights are frozen, and some may have adapters."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from jaxtrain.errors import InputError
from jaxtrain.model.adapted import A, B
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.model.token_rows import ROWS, rows_weight
from jaxtrain.model.weights import Weight
from jaxtrain.settings.lora import Tuning
from jaxtrain.settings.number_ranges import members, spelled

RANK = "lora_rank"


def tuned(base: Blueprint, tuning: Tuning, tensors: Mapping[str, Sequence[str]]) -> Blueprint:
    """`tensors` are the weights' names in `transformers`."""
    frozen = matching("train.freeze", tuning.freeze, base.weights, tensors)
    targets = _targets(base, tuning, tensors) if tuning.rank else set()
    carried = set(base.carried)
    tokens, weights = _token_ids(base, tuning, frozen), {}
    for name, weight in base.weights.items():
        stays = tuning.rank or name in frozen
        weights[name] = dataclasses.replace(weight, trains=False, steer=None) if stays else weight
        if name in targets - frozen - carried:
            weights[name + A], weights[name + B] = _adapter(weight, tuning.rank)
        if tokens and name in {base.embedding, base.head} - frozen:
            weights[name + ROWS] = rows_weight(weight, len(tokens))
    if not any(weight.trains for weight in weights.values()):
        raise InputError(f"train.freeze={','.join(tuning.freeze)} leaves no weight to train.")
    groups = []
    for group in base.groups:
        adapted = tuple(name for name in group.layer.names if name + A in weights)
        layer = dataclasses.replace(group.layer, adapted=adapted, adapter_scale=tuning.scale)
        groups.append(dataclasses.replace(group, layer=layer))
    return dataclasses.replace(base, weights=weights, groups=tuple(groups), trained_tokens=tokens)


def _token_ids(base: Blueprint, tuning: Tuning, frozen: set[str]) -> list[int]:
    if tuning.tokens and (last := tuning.tokens[-1][1]) >= (vocab := base.model.vocab):
        raise InputError(
            f"lora.tokens has the id {last}, outside model.vocab={vocab}. lora.tokens={vocab - 1} would work."
        )
    if tuning.tokens and {base.embedding, base.head} <= frozen:
        raise InputError(
            f"train.freeze={','.join(tuning.freeze)} freezes the rows of lora.tokens={spelled(tuning.tokens)[:80]}. "
            "Take the embedding and the head out of it, or set lora.tokens=[]."
        )
    return members(tuning.tokens)


def _targets(base: Blueprint, tuning: Tuning, tensors: Mapping[str, Sequence[str]]) -> set[str]:
    matrices = {
        name: weight
        for name, weight in base.weights.items()
        if weight.stacked and weight.low_precision and len(weight.shape) == 3 + ("expert" in weight.axes)
    }
    if tuning.targets:
        return matching("lora.targets", tuning.targets, matrices, tensors)
    return {name for name, weight in matrices.items() if weight.role == "matrix" and weight.adapts}


def matching(
    key: str, patterns: Iterable[str], weights: Mapping[str, Weight], tensors: Mapping[str, Sequence[str]]
) -> set[str]:
    """A pattern matches a weight if it matches a run of whole parts of one of its names."""
    found = set()
    for pattern in patterns:
        dotted = f"*.{pattern}.*"
        hits = {name for name in weights for it in (name, *tensors[name]) if fnmatch.fnmatchcase(f".{it}.", dotted)}
        if not hits:
            raise InputError(f"{key}: {pattern} matches none of {', '.join(weights)}.")
        found |= hits
    return found


def _adapter(weight: Weight, rank: int) -> tuple[Weight, Weight]:
    """B starts at zero, so that the model starts unchanged. A has the variance that PEFT gives it."""
    (*stack, inputs, outputs), (*stack_axes, input_axis, output_axis) = weight.shape, weight.axes
    a = Weight((*stack, inputs, rank), (*stack_axes, input_axis, RANK), "adapter", (3 * inputs) ** -0.5)
    b = Weight((*stack, rank, outputs), (*stack_axes, RANK, output_axis), "adapter")
    return dataclasses.replace(a, group=weight.group), dataclasses.replace(b, group=weight.group)
