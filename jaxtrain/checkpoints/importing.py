"""Reads a Hugging Face model's weights onto the mesh. Each device's part is read straight from the files."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.weights.adapters import read_adapters
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.model.token_rows import ROWS, read_rows
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.step.program import StepProgram


def import_weights(program: "StepProgram", notify: Notify = lambda message: None) -> dict[str, jax.Array]:
    """The weights of `model.init_from`, placed for `program.init_state`."""
    config = program.config
    stored = StoredModel(config.model, config.lora.init_from)
    for notice in stored.notices:
        notify(notice)
    adapters = read_adapters(config, stored) if config.lora.init_from else {}
    placed = {name: program.placement.from_portable(name, values) for name, values in adapters.items()}
    return first_weights(program, stored.reader, placed)


def first_weights(
    program: "StepProgram", reader: Callable[[str], Callable[..., np.ndarray]], adapters: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The model's own weights from their readers, these adapters, and new ones for the rest."""
    placement, weights = program.placement, dict(adapters)
    for name in blueprint_of(program.config.model).weights:
        weights[name] = placement.from_regions(name, read := reader(name))
        if name + ROWS in program.trained and name + ROWS not in weights:
            weights[name + ROWS] = placement.from_portable(name + ROWS, read_rows(read, program.config.tuning.tokens))
    new = [name for name in program.trained if name not in weights]
    return weights | program.init_weights(new) if new else weights
