"""The ways in which a config's step calls its attention kernel."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxtrain.families.registry import blueprint_of
from jaxtrain.kernels.attention import NO_WINDOW, Use
from jaxtrain.parallel.context import halo
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.parallel.traced.layer_costs import trace_costs
from jaxtrain.settings.model import ModelConfig


def attention_uses(
    model: ModelConfig, precision: str, many_documents: bool, rows: int, length: int, tp: int = 1
) -> Iterator[Use]:
    """Of one micro-batch on one `tp` rank, with the rows whole."""
    blueprint, dtype = blueprint_of(model), np.dtype(DTYPES[precision]).name
    for group in blueprint.groups:
        for call in trace_costs(blueprint, group, tp, length=length).attention:
            windows = tuple(size if size < length else NO_WINDOW for size in call.windows)
            is_packed = many_documents or (call.options.chunk or length) < length
            asked = dtype, call.head_dim, call.value_dim, is_packed, windows, call.options
            yield Use(*asked, rows=rows, length=length, heads=call.heads, kv_heads=call.kv_heads)


def across(whole: Use, cp: int, variant: str) -> Iterator[Use]:
    """What context parallelism makes of a use."""
    if cp == 1 or variant == "ulysses":
        yield dataclasses.replace(
            whole, heads=math.lcm(whole.heads, cp) // cp, kv_heads=math.lcm(whole.kv_heads, cp) // cp
        )
        return
    if count := whole.windows.count(NO_WINDOW):
        yield dataclasses.replace(whole, windows=(NO_WINDOW,) * count, length=whole.length // cp)
    if sizes := tuple(size for size in whole.windows if size != NO_WINDOW):
        piece = whole.length // (2 * cp)
        reach = int(halo.length_of(max(sizes), piece, cp))
        yield dataclasses.replace(
            whole, many_documents=True, windows=sizes, halo=reach, rows=2 * whole.rows, length=piece
        )
