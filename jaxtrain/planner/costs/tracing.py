"""A layer's traced costs at each size of `tp`, from few traces: tracing is most of a search's time."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.parallel.layout import axes_split_by_tp
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.parallel.traced.layer_costs import USUAL_LENGTH, LayerCosts, trace_costs


class Figures(NamedTuple):
    """A traced layer's costs as arrays. A figure is a leaf of `Costs`, or of `Product`."""

    costs: np.ndarray
    """[figure, kind of recomputation]"""
    products: np.ndarray
    """[figure, matmul]"""


class Traces(NamedTuple):
    """Traces one group's layer, in one precision and on rows of one length."""

    blueprint: Blueprint
    group: Group
    dtype: Any
    in_fp8: bool
    length: int = USUAL_LENGTH
    fuses_recurrences: bool = False

    def at(self, tp: int) -> LayerCosts:
        return trace_costs(self.blueprint, self.group, tp, self.dtype, self.in_fp8, self.length, self.fuses_recurrences)

    def can_have(self, tp: int) -> bool:
        """Whether the layer can be traced at this size of `tp`, which no layout of the search need have."""
        part = mixing.ModelPart(self.blueprint, self.group.name, self.length)
        return not mixing.works_along_rows(part) and not mixing.under_tp(part, tp, 1)


@functools.lru_cache(maxsize=1024)
def traced_figures(traces: Traces, tp: int) -> Figures:
    layer = traces.at(tp)
    return Figures(
        *(np.array(list(map(jax.tree.leaves, it)), float).T for it in (layer.by_recompute.values(), layer.products))
    )


@functools.lru_cache(maxsize=1024)
def derived_figures(traces: Traces, tp: int) -> Figures:
    """Interpolates `traced_figures` from at most three sizes of `tp`. `tp=1` has no collectives, so it is traced.

    On a rank, each array is whole, split over `tp`, or split over the key/value heads, so every cost is a sum of
    three such terms. Only `offloadable` is approximate, since an activation's size decides whether it is offloaded.
    """
    model = traces.blueprint.model
    anchors = _anchors(traces.blueprint)
    if tp == 1 or tp in anchors or not all(map(traces.can_have, anchors)):
        return traced_figures(traces, tp)
    weights = np.linalg.lstsq(_shares(anchors, model.kv_heads), _shares([tp], model.kv_heads), rcond=None)[0]
    traced = zip(*(traced_figures(traces, anchor) for anchor in anchors), strict=True)
    return Figures(*((np.stack(each, -1) @ weights[:, 0]).round(6) for each in traced))  # Counts stay whole.


def _shares(sizes: list[int], kv_heads: int) -> np.ndarray:
    """[way to split, size of `tp`]: a rank's share of an array."""
    return np.array([[1, 1 / tp, 1 / min(tp, kv_heads)] for tp in sizes]).T


def _anchors(blueprint: Blueprint) -> list[int]:
    """The sizes of `tp` to trace: the least above 1, and those just below and above the number of key/value heads."""
    model = blueprint.model
    common = int(np.gcd.reduce([model.heads, *(size for *_, size in axes_split_by_tp(blueprint))]))
    sizes = [tp for tp in range(2, common + 1) if common % tp == 0]
    splitting = [tp for tp in sizes if model.kv_heads % tp == 0]
    copying = [tp for tp in sizes if tp > model.kv_heads and tp % model.kv_heads == 0]
    return sorted({*splitting[:1], *splitting[-1:], *copying[: max(3 - len(splitting), 1)]})
