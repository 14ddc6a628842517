"""The strength of expert balancing in a `config.json`, converted to and from that of our formula."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.settings.section import Settings

# Under this key, an export keeps the settings that transformers has no key for.
OWN = "jaxtrain"
_OWN_KEYS = ("router_z_loss", "balance_bias_rate")


@dataclasses.dataclass(frozen=True)
class Balancing:
    key: str
    """Of the balance loss's weight."""
    default: float
    ratio: Callable[[Any], float] = lambda model: 1.0
    """Of the publisher's loss to ours, for the same routing."""
    placeholder: float | None = None
    """A value in the published files that nothing was trained with."""

    def read(self, found: Settings, model: Any) -> Settings:
        weight, own = found.get(self.key), found.get(OWN) or {}
        if weight is None or (weight == self.placeholder and not own):
            weight = self.default
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < 1e9:
            raise InputError(f"{self.key} is {shown(weight)}. It must be a number of 0 or more.")
        if not isinstance(own, dict):
            raise InputError(f"{OWN} is {shown(own)}. It must be a JSON object.")
        return {"balance_loss": _tidy(weight * self.ratio(model), 12)} | {
            key: own[key] for key in _OWN_KEYS if key in own
        }

    def write(self, model: Any, origin: Settings, stores_bias: bool) -> Settings:
        """Only a type that stores the routing bias can go on steering it."""
        weight = _tidy(model.balance_loss / self.ratio(model), 14)
        if isinstance(given := origin.get(self.key), int | float) and math.isclose(given, weight, rel_tol=1e-10):
            weight = given
        own = {key: getattr(model, key) for key in _OWN_KEYS if stores_bias or key != "balance_bias_rate"}
        return {self.key: weight, OWN: own}


def _tidy(number: float, digits: int) -> float:
    """Without the noise of the conversion, so that a round trip gives the same number."""
    return float(f"{number:.{digits}g}")


def _top_k_over_layers(model: Any) -> float:
    """In transformers, the experts' shares sum to `top_k`, not 1, and the layers are averaged, not summed."""
    dense = {layer for layer in getattr(model, "mlp_only_layers", ()) if layer < model.layers}
    return model.top_k / (model.layers - len(dense))


OF_TRANSFORMERS = Balancing("router_aux_loss_coef", 1e-3, _top_k_over_layers)
# DeepSeek-V3's formula is ours. Its report and GLM-4.5's give this weight.
OF_DEEPSEEK = Balancing("aux_loss_alpha", 1e-4)
