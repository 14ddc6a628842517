"""What an objective adds to a step beside its forward passes: its columns, the reference's weights, and sampling."""

import math

import numpy as np

from jaxtrain.objectives.registry import objective_of
from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.parallel.traced.flops import attention_calls, layer_weights_per_token
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.settings.run import MOST_SLOTS

# A layer's kernels and collectives in one step of decoding. Each takes a launch, however little it does.
KERNELS_A_LAYER = 20


def column_bytes(steps: Steps) -> Values:
    """Of the step's batch, and of the next, which waits beside it."""
    columns = objective_of(steps.config).columns.values()
    a_token = sum(np.dtype(it.dtype).itemsize * math.prod(it.shape) for it in columns)
    return 2 * a_token * steps.tokens * steps.choices.micro_batches


def reference_bytes(steps: Steps) -> Values:
    if not objective_of(steps.config).keeps_reference:
        return 0
    return sum((steps.itemsize if it.large else FP32) * it.shard * n for it, n in steps.all_shards if it.like.trains)


def sampling_seconds(steps: Steps, kernels: KernelRates) -> Values:
    """If every reply takes all its tokens. Each reads the weights and the cache, and the stages take turns."""
    if not (tokens := objective_of(steps.config).reply_tokens):
        return 0
    choices, model, length = steps.choices, steps.model, steps.config.data.seq_len
    replies = np.ceil(choices.micro_batch * choices.micro_batches / choices.cp)
    turns, weights = np.ceil(replies / MOST_SLOTS), sum(it.working * n for it, n in steps.all_shards) * choices.pp
    a_reply = sum(
        np.minimum(window, length - tokens / 2) * call.kv_heads * (call.head_dim + call.value_dim)
        for call in attention_calls(model, length)
        for window in call.windows
    )
    reading = kernels.memory_seconds(steps.itemsize * (turns * weights + replies * a_reply / steps.axis_sizes["tp"]))
    launching = turns * KERNELS_A_LAYER * model.layers * kernels.kernel_us * 1e-6
    multiplying = 2 * layer_weights_per_token(model, length) * replies * length / choices.tp
    return tokens * (reading + launching) + multiplying / (kernels.matmul_tflops * 1e12)
