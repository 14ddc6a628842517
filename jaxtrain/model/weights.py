"""How a module declares a weight. Shardings, initial values, optimizers and checkpoints all follow from that."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxtrain.errors import InputError, suggest

Role = Literal["embedding", "matrix", "expert", "router", "norm", "bias", "balance_bias", "adapter"]
Weights = dict[str, Array]
Reports = dict[str, Array]
# The name of a probe among a layer's weights. Its gradient is a report, under the same name, that backward makes.
PROBE = "/probe"
# From what one layer reported in a step to the amount that its weight moves.
Steering = Callable[[Mapping[str, Array]], Array]

_STANDARD_AXES: dict[str, Callable[[Any], int]] = {
    "vocab": lambda model: model.vocab,
    "hidden": lambda model: model.hidden,
    "heads": lambda model: model.heads * model.head_dim,
    "kv_heads": lambda model: model.kv_heads * model.head_dim,
    "head_dim": lambda model: model.head_dim,
    "mlp": lambda model: model.mlp,
    "shared_mlp": lambda model: model.shared_experts * model.mlp,
    "expert": lambda model: model.experts,
    "score": lambda model: model.experts,
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What a family's modules are built from: its settings, and the size of each named axis."""

    model: Any
    """The `model` section, of the family's own settings class."""
    rngs: nnx.Rngs
    """For stock Flax modules, which draw their own initial values."""
    own_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def where(self, **axes: int) -> "Sizes":
        """With more axes, or other sizes for the standard ones. `tp` and `ep` split only the standard ones."""
        return dataclasses.replace(self, own_axes={**self.own_axes, **axes})

    def __getitem__(self, axis: str) -> int:
        if axis in self.own_axes:
            return self.own_axes[axis]
        if axis not in _STANDARD_AXES:
            known = suggest(axis, [*_STANDARD_AXES, *self.own_axes])
            raise InputError(f"a weight has the unknown axis {axis}. {known} sizes.where({axis}=N) adds one.")
        return _STANDARD_AXES[axis](self.model)


@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight in its one-device form. Matrices are [input, output]; a group's layers are stacked on a first axis."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: Role
    std: float = 0.0
    mean: float = 0.0
    trains: bool = True
    """If not, it has no gradient and no optimizer state."""
    steer: Steering | None = None
    draw: Callable[[Array], Array] | None = None
    """In place of `mean` and `std`: from a random key to one layer's initial value."""
    group: str | None = None
    """The group of layers that it belongs to."""
    adapts: bool = True
    """If not, it gets an adapter only where `lora.targets` names it."""
    has_own_std: bool = False
    """Then muP leaves `std` as it is."""
    rate: float = 1.0
    """muP's factor of its learning rate under Adam."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked(self) -> bool:
        return self.group is not None

    @property
    def low_precision(self) -> bool:
        """Whether the passes use a copy in `train.precision`. The rest are small and stay in fp32."""
        return self.role in ("embedding", "matrix", "expert")

    @property
    def is_large_and_frozen(self) -> bool:
        """It then needs no fp32 master copy, and a run saves it only once."""
        return self.low_precision and not self.trains and not self.steer

    def initial_value(self, key: Array) -> Array:
        """Of one layer, if it is stacked."""
        shape = self.shape[self.stacked :]
        if self.draw:
            return self.draw(key)
        return self.mean + jax.random.normal(key, shape) * self.std if self.std else jnp.full(shape, self.mean)


def weight(
    sizes: Sizes,
    axes: str,
    role: Role | None = None,
    *,
    writes_residual: bool = False,
    mean: float | None = None,
    std: float | None = None,
    trains: bool = True,
    steer: Steering | None = None,
    adapts: bool = True,
) -> nnx.Param:
    """A weight with these axes, such as `"hidden mlp"`. It has a shape but no values until a step gives it some.

    By default a vector is a bias, which starts at 0, and anything else a matrix, which starts at `model.init_std`.
    A norm starts at 1. `writes_residual` divides the start by √(2·layers), so that depth does not grow the stream.
    """
    names, model = tuple(axes.split()), sizes.model
    role = role or ("bias" if len(names) == 1 else "expert" if "expert" in names else "matrix")
    if role not in get_args(Role):
        raise InputError(f"a weight has the unknown role {role}. {suggest(role, get_args(Role))}")
    has_own_std = std is not None
    if std is None:
        std = 0.0 if role in ("norm", "bias", "balance_bias") else model.init_std
    std = std / math.sqrt(2 * model.layers) if writes_residual else std
    shape, mean = tuple(sizes[name] for name in names), float(role == "norm") if mean is None else mean
    declared = Weight(shape, names, role, std, mean, trains, steer, adapts=adapts, has_own_std=has_own_std)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), declared=declared)
