"""The time of a layer's matmuls and the head's, each priced by its shape, as in `explain --target`."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtrain.kernels.blocks import kernel_width
from jaxtrain.kernels.cudnn_sizes import BLACKWELL
from jaxtrain.parallel.costing.distinct import distinct
from jaxtrain.parallel.costing.layouts import FP32, Values
from jaxtrain.parallel.expert.costs import ExpertRows, busiest_share
from jaxtrain.parallel.traced.layer_costs import Extent, Product
from jaxtrain.planner.costs.groups import GroupCosts
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.planner.hardware.rates import grouped_share, speed_over_bf16, tile_fill

# Without the grouped matmul, the experts run as a loop over blocks of rows. Each matmul in it launches so many kernels.
KERNELS_PER_BLOCK = 4
# A pass has two such loops: one for the experts' up and gate projections, and one for their down projection.
LOOPS_A_PASS = 2
# In FP8, that loop quantises both operands for each block: the bytes that it moves for an entry, and its kernels.
FP8_ROUNDING_BYTES, FP8_ROUNDING_KERNELS = 5, 5
# The bytes moved for each entry of the operands of an FP8 weight gradient, which are quantised and then transposed.
FP8_PREPARATION = 4
# With delayed scales, the kernels that make the operands round them.
FP8_TRANSPOSE = 2


class Matmuls(NamedTuple):
    """One layer's. Each field is [pass, layout]."""

    dense_seconds: np.ndarray
    expert_seconds: np.ndarray
    kernels: np.ndarray


def layer_matmuls(steps: Steps, group: GroupCosts, kernels: KernelRates) -> Matmuls:
    choices = steps.choices
    first, places = distinct(choices.tp, choices.ep, steps.tokens, steps.splits_work, steps.halves)

    def column(values: Values) -> np.ndarray:
        return np.broadcast_to(values, len(places))[first, None]

    # From here on, arrays are [distinct layout, matmul].
    tps = choices.tp[first].astype(int).tolist()
    by_tp = {tp: group.products_at(tp) for tp in set(tps)}
    product = jax.tree.map(lambda *each: np.array(each), *map(by_tp.get, tps))
    rows, tokens = jax.tree.map(column, group.rows), column(steps.tokens)
    of_experts = product.m.per_row + product.k.per_row + product.n.per_row > 0
    dense = column(steps.halves) * _dense_seconds(steps, product, kernels, tokens / column(steps.halves)) * ~of_experts
    grouped = np.zeros_like(dense)
    if of_experts.any():
        busiest = rows._replace(multiplied=rows.multiplied * column(busiest_share(steps)))
        here, in_fp8 = column(steps.model.experts / choices.ep), steps.config.train.precision == "fp8"
        in_fp8 = in_fp8 & ~rows.fused if steps.config.train.grouped_matmul != "mosaic_fp8" else in_fp8
        grouped = _expert_seconds(product, kernels, busiest, here, in_fp8)
        grouped = (grouped + _sync_seconds(group, product, kernels, busiest, here)) * of_experts
    runs = np.array(product.runs)
    totals = np.array([(runs * each).sum(-1) for each in (dense, grouped, 1)]).transpose(0, 2, 1, 3)
    return Matmuls(*group.averaged(lambda recompute: totals[:, :, recompute, places]))


def head_seconds(steps: Steps, kernels: KernelRates) -> Values:
    """For one micro-batch. Each chunk of the loss computes its logits, the input's gradient and the head's."""
    tokens, width, rows, size = steps.logits.tokens, steps.model.hidden, steps.logits.vocab, steps.itemsize
    first, places = distinct(tokens, rows)
    tokens, rows, tflops = tokens[first], rows[first], kernels.matmul_tflops * speed_over_bf16(size)
    products = [(tokens, width, rows, size)] * steps.runs_of("forward") + [(tokens, rows, width, size)]
    products += [(rows, tokens, width, 2 * FP32)] * steps.head.like.trains
    seconds = sum(_seconds(kernels, tflops, (m, k, n), size, result) for m, k, n, result in products)
    return steps.logits.chunks * np.asarray(seconds)[places]


def _sides(product: Product, tokens: Values, rows: Values) -> list[Values]:
    def side(extent: Extent) -> Values:
        return np.maximum(extent.fixed + extent.per_token * tokens + extent.per_row * rows, 1)

    return [side(extent) for extent in product[:3]]


def _seconds(kernels: KernelRates, tflops: Values, sides: tuple, operand_size: Values, result_size: Values) -> Values:
    m, k, n = sides
    moved = (m + n) * k * operand_size + m * n * result_size
    return kernels.matmul_seconds(2 * m * k * n, tflops * tile_fill(kernels, 1, m, n), moved)


def _multiplies_in_fp8(steps: Steps) -> bool:
    """With a scale for each tile, FP8 runs at bf16's speed. So does MXFP8 before Blackwell."""
    train = steps.config.train
    has_mx = train.fp8_scaling == "mx" and train.scaled_matmul != "bf16" and steps.cluster.capability >= BLACKWELL
    return steps.config.holds_fp8_weights or has_mx


def _fp8_speed_up(product: Product, kernels: KernelRates) -> Values:
    return kernels.fp8_speed_up * kernels.fp8_gradient_share ** _is_of_backward(product)


def _is_of_backward(product: Product) -> Values:
    """Whether the matmul computes a gradient, which is so if forward does not run it."""
    return np.asarray(product.runs[0][0]) == 0


def _dense_seconds(steps: Steps, product: Product, kernels: KernelRates, tokens: Values) -> Values:
    size, is_gradient = product.operand_itemsize, product.k.fixed == 0
    in_fp8 = (size < FP32) & _multiplies_in_fp8(steps)
    speed_up: Values = np.where(in_fp8, _fp8_speed_up(product, kernels), speed_over_bf16(size))
    tflops = kernels.matmul_tflops * speed_up
    m, k, n = _sides(product, tokens, 0)
    # A weight's gradient is read as well as written, since it is accumulated.
    plain = _seconds(kernels, tflops, (m, k, n), np.where(in_fp8, 1, size), product.result_itemsize * (1 + is_gradient))
    preparation = FP8_TRANSPOSE if steps.config.train.fp8_scaling == "delayed" else FP8_PREPARATION
    plain += in_fp8 * is_gradient * kernels.memory_seconds(preparation * (m + n) * k)
    return np.where(product.is_exact, 2 * m * k * n / (kernels.exact_matmul_tflops * 1e12), plain)


def _expert_seconds(product: Product, kernels: KernelRates, rows: ExpertRows, here: Values, in_fp8: Values) -> Values:
    size, bandwidth, is_gradient = product.operand_itemsize, kernels.memory_gbps * 1e9, product.k.per_row > 0
    m, k, n = _sides(product, 0, rows.block)
    blocks, matrix = rows.multiplied / rows.block, m * k * n / rows.block
    of_rows = (m * k + k * n + m * n - matrix) * size
    moved = rows.parts * here * matrix * product.result_itemsize + blocks * of_rows
    depth = np.where(is_gradient, m, k)
    rows_a_group = rows.multiplied / rows.parts / here
    depth, width = kernel_width(depth), kernel_width(n)
    share = grouped_share(rows_a_group, depth, width)
    fused = kernels.matmul_seconds(2 * rows.multiplied * depth * width, share * kernels.grouped_matmul_tflops, moved)
    rounding = (
        FP8_ROUNDING_BYTES * rows.parts * here * matrix * ~is_gradient + FP8_TRANSPOSE * rows.slots * depth
    ) / bandwidth
    fused = np.where(in_fp8, fused / kernels.grouped_fp8_speed_up + rounding, fused)
    # The loop copies each block's rows, and each expert's matrix or that matrix's gradient.
    of_experts = rows.parts * here * matrix * np.where(is_gradient, 3 * FP32, 2 * size)
    copies = (2 * blocks * of_rows + of_experts) / bandwidth
    waits = KERNELS_PER_BLOCK * kernels.kernel_us * 1e-6
    waits += in_fp8 * (FP8_ROUNDING_KERNELS * kernels.kernel_us * 1e-6 + FP8_ROUNDING_BYTES * (m + n) * k / bandwidth)
    written = product.result_itemsize * (1 + is_gradient)
    speed_up: Values = np.where(in_fp8, _fp8_speed_up(product, kernels), speed_over_bf16(size))
    tflops = kernels.matmul_tflops * speed_up
    one_block = _seconds(kernels, tflops, (m, k, n), size, written)
    # In FP8, a separate kernel accumulates each block's weight gradient.
    waits += in_fp8 * is_gradient * (size + 2 * FP32) * matrix / bandwidth
    return np.where(rows.fused, fused, blocks * (one_block + waits) + copies)


def _sync_seconds(group: GroupCosts, product: Product, kernels: KernelRates, rows: ExpertRows, here: Values) -> Values:
    """The host reads the loop's condition once a block and once an expert. The loop's matmuls share that wait."""
    matrices = len(group.expert_matrices)
    reads = rows.multiplied / rows.block + rows.parts * here
    # Weight gradients add no wait: they share the input gradient's loop.
    return ~rows.fused * (product.k.per_row == 0) * LOOPS_A_PASS / matrices * reads * kernels.host_sync_us * 1e-6
