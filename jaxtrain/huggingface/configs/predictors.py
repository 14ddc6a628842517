"""Where a model type stores its layers of multi-token prediction."""

import dataclasses
from collections.abc import Collection, Mapping

from jaxtrain.huggingface.configs.values import at_least, positive
from jaxtrain.settings.model import MOST_PREDICTORS
from jaxtrain.settings.section import Settings

LEFT_OUT = "multi-token prediction"


@dataclasses.dataclass(frozen=True)
class PredictorNames:
    key: str
    """Of `config.json`, for their number."""
    start: str
    """How the names of all of one's tensors start. It may hold `{layer}`, which counts on from the model's layers."""
    tensors: Mapping[str, str]
    """After `start`, those of `token_norm`, `state_norm`, `join` and `out_norm`, and any others that it spells out."""
    block: str = ""
    """What stands between `start` and the names that the type has for a layer's tensors."""
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Tensors that only repeat the model's `embed` or `head`."""
    weight: float = 0.1
    """Of their loss, as the publisher's training ended."""

    @property
    def most(self) -> int:
        return MOST_PREDICTORS if "{layer}" in self.start else 1

    def starts(self, found: Settings) -> list[str]:
        """For each that a `config.json` states."""
        first, count = positive(found, "num_hidden_layers"), at_least(0, found, self.key)
        return [self.start.format(layer=first + depth) for depth in range(min(count, self.most))]

    def count_in(self, found: Settings, tensors: Collection[str]) -> int:
        """A folder that transformers saved states them still, but has lost their tensors."""
        held = [start + self.tensors["join"] in tensors for start in self.starts(found)]
        return [*held, False].index(False)
