"""Narrows a mismatch in `verify` down to an axis and to a part of the model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.config import Config
from jaxtrain.families.registry import blueprint_of
from jaxtrain.tracing.sources import is_own

ONE_DEVICE = "dp=1"
_SPLIT_BY = {
    "dp": "row",
    "tp": "token, head and MLP column",
    "cp": "token",
    "pp": "layer",
    "ep": "row and expert",
}
# A weight's name, and the number of its layer.
Origin = tuple[str | None, int | None]


@dataclasses.dataclass(frozen=True)
class Culprit:
    failing: tuple[str, ...]
    """The axes, as `tp=2`, that differ alone. `dp=1` stands for the run's other settings."""
    matching: tuple[str, ...]
    """Those that match alone."""
    in_forward: bool
    weight: str | None
    """The first that backward spoils; or, if the loss differs, the one whose gradient differs most."""
    layer: int | None
    line: str | None
    """Where the user's module that holds the weight is called."""

    @classmethod
    def found(
        cls, config: Config, matches: Callable[[str], bool | None], in_forward: bool, origin: Origin
    ) -> "Culprit":
        """`matches` tries a mesh, with the run's other settings."""
        tried = {ONE_DEVICE: matches(ONE_DEVICE)}
        if tried[ONE_DEVICE] is not False:
            tried |= {f"{axis}={n}": matches(f"{axis}={n}") for axis, n in config.mesh.sizes.items() if n > 1}
        failing, matching = (tuple(mesh for mesh in tried if tried[mesh] is verdict) for verdict in (False, True))
        return cls(failing, matching, in_forward, *origin, origin[0] and _own_line(config, origin[0]))

    def __str__(self) -> str:
        return "\n".join(filter(None, [self._axis, self._part, self._remedy]))

    @property
    def _axis(self) -> str:
        if self.failing == (ONE_DEVICE,):
            return "No axis is at fault: one device differs too, with the run's micro-batch, recomputation and kernels."
        if self.failing:
            return f"The fault lies with {' and with '.join(self.failing)}, which differs with no other axis too."
        return "No axis that could be tried alone is at fault, so it lies with several together."

    @property
    def _part(self) -> str | None:
        if not self.weight:
            return None
        part = self.weight + f" of layer {self.layer}" * (self.layer is not None) + f" ({self.line})" * bool(self.line)
        if self.in_forward:
            return f"The loss differs, so it is in the forward pass. The gradient that differs most is that of {part}."
        return f"Backward first goes wrong at {part}, or just after it in the model."

    @property
    def _remedy(self) -> str:
        things = " and each ".join(_SPLIT_BY[mesh.partition("=")[0]] for mesh in self.failing) or "row, token and head"
        works = [mesh for mesh in self.matching if mesh != ONE_DEVICE] or self.matching
        return " ".join(
            [
                f"Outside `ops`, a layer must treat each {things} by itself, and must not depend on the mesh or on",
                "Python's state. Mend that part, or if it is built in, report this as a fault of jaxtrain.",
                *([f"--mesh {' or '.join(works)} matches."] if works else []),
            ]
        )


def origin_of(
    config: Config,
    found: Mapping[str, np.ndarray],
    right: Mapping[str, np.ndarray],
    differs: Callable[[np.ndarray, np.ndarray], bool],
) -> Origin | None:
    """The last weight of the model whose gradient differs: backward spoils all that come before the fault."""
    blueprint = blueprint_of(config.model, config.tuning)
    names = [name for name in blueprint.weights if name in found and name in right]
    entry = [name for name in names if name.partition(".")[0] == "embed"]
    # A tied table also has the embedding's gradient, which comes last.
    order: list[tuple[str, Any, int | None]] = [(name, ..., None) for name in entry]
    layers = sorted((layer, index, it.name) for it in blueprint.groups for index, layer in enumerate(it.layers))
    for layer, index, group in layers:
        order += [(name, index, layer) for name in names if blueprint.weights[name].group == group]
    order += [(name, ..., None) for name in names if not blueprint.weights[name].group and name not in entry]
    return next(((name, layer) for name, at, layer in order[::-1] if differs(found[name][at], right[name][at])), None)


def _own_line(config: Config, weight: str) -> str | None:
    """Of the `__call__` of the innermost module, on the way to that weight, that is the user's."""
    blueprint, (part, *path) = blueprint_of(config.model), weight.split(".")
    templates = {group.name: group.layer for group in blueprint.groups} | blueprint.outer
    blank: Any = np.zeros(())
    module, line = templates[part].bind(dict.fromkeys(templates[part].names, blank)), None
    while isinstance(module, nnx.Module):
        code = getattr(type(module).__call__, "__code__", None)
        if code and is_own(code.co_filename):
            line = f"{code.co_filename}:{code.co_firstlineno}"
        module = getattr(module, path.pop(0), None) if path else None
    return line
