"""Distillation: the cross-entropy of the student's whole softmax against a teacher's top k, renormalised."""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from jax import Array
from pydantic import Field, field_validator

from jaxtrain.errors import InputError
from jaxtrain.files.paths import exists
from jaxtrain.objectives import Arrays, Column, LiveModel, Objective, ReadRows, Section, Teacher, register
from jaxtrain.settings.data import absolute
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Positive, Size


class DistillSettings(Section):
    """With `train.objective=distill`: see [Distillation](tuning.md#distillation)."""

    teacher: str | None = None
    """A run's folder, or a Hugging Face folder or name, whose ids mean what the student's do."""
    top_k: Annotated[Size, Field(le=1024)] = 32
    """How many of the teacher's likeliest tokens are kept for each place."""
    weight: Annotated[Positive, Field(le=1)] = 1.0
    """The share of the loss that is against the teacher. The rest is against the data's own tokens."""
    mesh: str | None = None
    """The teacher's layout. By default the run's, or else ZeRO-3 over all devices."""
    cache: str | None = None
    """A folder for the teacher's scores, which all hosts must share. By default one in `$JAXTRAIN_CACHE`."""

    @field_validator("teacher", "cache", mode="before")
    @classmethod
    def _read_path(cls, value: Any, about: Any) -> Any:
        is_path = isinstance(value, str | Path) and (about.field_name == "cache" or exists(value))
        return absolute(value) if is_path else value


@register
class Distill(Objective):
    name = "distill"
    settings = DistillSettings
    imitates = True

    def __init__(self, config: Config, options: Any = None) -> None:
        super().__init__(config, options)
        if options.top_k > (vocab := config.model.vocab):
            raise InputError(f"distill.top_k={options.top_k} is over model.vocab. distill.top_k={vocab} would work.")
        self.teacher = Teacher(options.teacher, options.top_k, options.mesh, options.cache)
        shape = (options.top_k,)
        self.columns = {"students": Column(np.int32, shape, scored=True), "teachers": Column(np.float32, shape)}

    def prepare(self, read: ReadRows, model: LiveModel) -> ReadRows:
        def with_scores(start: int, stop: int) -> dict[str, np.ndarray]:
            ids, log_probs = model.taught(rows := read(start, stop))
            return {**rows, "students": ids, "teachers": log_probs}

        return with_scores

    def token_loss(self, log_prob: Array, log_z: Array, token: Arrays) -> Array:
        share = self.options.weight
        return -share * (jax.nn.softmax(token["teachers"]) * token["students"]).sum() - (1 - share) * log_prob
