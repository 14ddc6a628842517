"""Refuses the parts of a `Decoder` that jaxtrain would otherwise ignore."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx

from jaxtrain.errors import InputError


def check_adds_nothing(name: str, part: Any, kind: type, known: Collection[str], remedy: str) -> None:
    """Only the `known` attributes of these classes are read."""
    _check_kind(name, part, kind, remedy)
    if callable(part) and not issubclass(kind, nnx.Module):
        code = getattr(part.__call__, "__code__", None)
        place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        raise InputError(f"{type(part).__name__}.__call__{place} would never be called. {remedy}")
    codes = (getattr(member, "__code__", None) for base in type(part).__mro__ for member in vars(base).values())
    named = {name for code in filter(None, codes) for name in code.co_names}
    for attribute in sorted(set(dir(part)) - set(dir(kind)) - set(known)):
        value = getattr(part, attribute)
        is_helper = attribute.startswith("_") or (callable(value) and attribute in named - vars(part).keys())
        if isinstance(value, nnx.Variable | nnx.Module) or not is_helper:
            raise InputError(f"{name} has the attribute `{attribute}`, which would never be used. {remedy}")


def check_is_used(name: str, part: Any, kind: type, known: Collection[str], argument: str) -> None:
    """An embedding or a head can use what it adds only in a `__call__` of its own."""
    remedy = f"Subclass {kind.__name__}, and do that work in its `__call__(self, {argument})`."
    _check_kind(name, part, kind, remedy)
    if type(part).__call__ is kind.__call__:
        check_adds_nothing(name, part, kind, known, remedy)


def _check_kind(name: str, part: Any, kind: type, remedy: str) -> None:
    if not isinstance(part, kind):
        raise InputError(
            f"{name} is of the class {type(part).__name__}, and must be jaxtrain's {kind.__name__}. {remedy}"
        )


def check_is_module(name: str, module: Any, arguments: str) -> None:
    if not isinstance(module, nnx.Module):
        raise InputError(
            f"{name} is of the class {type(module).__name__}, and must be one nnx.Module, called as {name}{arguments}."
        )


def check_tables(modules: Mapping[str, Any]) -> None:
    for name, number in (("embed", modules["embed"].scale), ("head", modules["head"].soft_cap)):
        if isinstance(number, nnx.Variable | jax.Array) or (name == "head" and number is not None and not number > 0):
            needs = "its scale must be a plain number" if name == "embed" else "its soft_cap must be None or above 0"
            raise InputError(f"{name}: {needs}.")
        if (table := getattr(modules[name], "weight", None)) is None and name == "head":
            continue
        if getattr(getattr(table, "declared", None), "axes", None) != ("vocab", "hidden"):
            raise InputError(f'{name}.weight must be declared as weight(sizes, "vocab hidden", "embedding").')
        for other, module in modules.items():
            if other != name and any(node is table for _, node in nnx.iter_graph(module)):
                raise InputError(
                    f"{other} holds the table of {name}, and would get a copy that trains by itself. "
                    "Only the head can share it: leave both as they are, and set model.tied=true."
                )


def check_weights(part: str, module: nnx.Module, is_layer: bool) -> None:
    for path, node in nnx.iter_graph(module):
        if not (isinstance(node, nnx.Variable) and (declared := getattr(node, "declared", None))):
            continue
        name = ".".join(map(str, (part, *path)))
        if not isinstance(node.get_value(), jax.ShapeDtypeStruct):
            raise InputError(
                f"{name} is given a value after `weight` declared it, which would not be used. Set its start with "
                "`mean` and `std`, or make it a plain `nnx.Param(value)`."
            )
        if declared.steer and not is_layer:
            raise InputError(f"{name} has a `steer`, which would never be called: only layers have reports.")
        is_table = (part == "embed" or name == "head.weight") and declared.axes[:1] == ("vocab",)
        if is_table and (len(declared.axes), declared.role) != (2, "embedding"):
            raise InputError(
                f'{name} has a row for each token, so declare it as weight(sizes, "vocab X", "embedding").'
            )
        if taken := {"layer", "vocab"}.intersection(declared.axes[is_table:]):
            raise InputError(
                f"{name} has the axis {min(taken)}, which jaxtrain splits over `pp` for its own use. "
                "Give it another name, with `sizes.where`."
            )
