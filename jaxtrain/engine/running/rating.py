"""`evaluate` on prompts: the objective samples replies and rates them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.checkpoints.trained_tokenizer import stop_ids
from jaxtrain.data import EvalData, Sources
from jaxtrain.engine.running.preparing import Preparer, Surroundings
from jaxtrain.huggingface.weights.origin import describe_origin
from jaxtrain.model.weights import Weights
from jaxtrain.step.program import StepProgram


def rate_sources(
    program: StepProgram, weights: Weights, held_out: Mapping[str, EvalData], checkpoint: Checkpoint | None
) -> dict[str, Any]:
    """The objective's figures over all prompts, and for each of the `sources`. With no checkpoint, of an import."""
    config, tokenizer = program.config, Sources(program.config).tokenizer
    origin = checkpoint.manifest["origin"] if checkpoint else describe_origin(config.model)
    has_chats = any(source.holds_chats for source in held_out.values())
    surroundings = Surroundings(tokenizer, stop_ids(tokenizer, origin) + tokenizer.turn_end_ids * has_chats)
    preparer = Preparer(config, lambda: (program, weights, None), lambda activity: None, surroundings)
    sources = {name: preparer.evaluate(source.read, len(source), 0) for name, source in held_out.items()}
    sizes, rated = list(map(len, held_out.values())), list(sources.values())
    return {key: float(np.average([it[key] for it in rated], weights=sizes)) for key in rated[0]} | {"sources": sources}
