"""What tensor parallelism sends in a layer, and what the split vocabulary holds and sends."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.kernels.cross_entropy import chunk_size
from jaxtrain.parallel.costing.layouts import FP32, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer
from jaxtrain.parallel.layout import working_size


class Logits(NamedTuple):
    """One device's logits of a micro-batch, which the loss computes a chunk of tokens at a time."""

    chunks: Values
    tokens: Values
    """In one chunk."""
    vocab: Values
    """This device's slice of the vocabulary, with its padding."""

    @classmethod
    def of(cls, layouts: Layouts) -> "Logits":
        tokens, tp, pp = chunk_size(layouts.tokens, layouts.model.hidden), layouts.choices.tp, layouts.choices.pp
        rows = working_size("vocab", layouts.model.vocab, tp * pp) * pp / layouts.stages_sharing(layouts.blueprint.head)
        return cls((1 + layouts.model.predictors) * np.ceil(layouts.tokens / tokens), tokens, rows)


def layer_transfers(layouts: Layouts, when: str, total_bytes: Values, calls: Values) -> Iterator[Transfer]:
    """Sequence parallelism in one pass of a layer. A family places those collectives, so its trace counts them."""
    tp, size = layouts.choices.tp, total_bytes / np.maximum(calls, 1)
    # In each of the two blocks, the input gradient's reduce-scatter overlaps with the weight gradients' matmuls.
    beside = (when == "backward") * ~layouts.splits_backward * 2 / np.maximum(calls, 2)
    for kind in "all_gather", "reduce_scatter":
        yield Transfer("tp", when, kind, size, calls / 2, tp, 1, overlaps=beside)


def embedding_transfers(layouts: Layouts, look_ups: int) -> Iterator[Transfer]:
    """Each rank looks tokens up in its slice of each table, and the results are summed. Gradients go the other way."""
    blueprint, tp, pp = layouts.blueprint, layouts.choices.tp, layouts.choices.pp
    for table, _ in blueprint.look_ups.values():
        size = layouts.tokens * blueprint.weights[table].shape[1] * layouts.itemsize
        count = look_ups + bool(blueprint.trained_part(table))
        yield Transfer(
            "pp", "micro_batch", "all_reduce", size / tp, count, layouts.stages_sharing(table), layouts.gpus / pp
        )
        yield Transfer("tp", "micro_batch", "all_gather", size, count, tp, 1)


def head_transfers(layouts: Layouts, logits: Logits) -> Iterator[Transfer]:
    """The head's input and its gradient, and each token's log-sum-exp and target logit."""
    tp, pp, forwards = layouts.choices.tp, layouts.choices.pp, layouts.runs_of("forward")
    gathers = (forwards + 1) * (1 + layouts.model.predictors)
    yield Transfer("tp", "micro_batch", "all_gather", layouts.activation_bytes, gathers, tp, 1)
    sharing = layouts.stages_sharing(layouts.blueprint.head)
    statistics = 2 * FP32 * logits.tokens * tp * sharing
    yield Transfer("tp", "micro_batch", "all_gather", statistics, forwards * logits.chunks * (sharing == 1), tp, 1)
    yield Transfer("pp", "micro_batch", "all_gather", statistics, forwards * logits.chunks, sharing, layouts.gpus / pp)
