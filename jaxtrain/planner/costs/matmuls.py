"""The time of a layer's matmuls and the head's, each priced by its shape as the estimate prices it."""

from typing import NamedTuple

import jax
import numpy as np

from jaxtrain.parallel.traced.layer_costs import Extent, Product
from jaxtrain.planner.costs import experts
from jaxtrain.planner.costs.distinct import distinct
from jaxtrain.planner.costs.groups import Layers
from jaxtrain.planner.costs.layouts import Layouts
from jaxtrain.planner.costs.shards import FP32
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.planner.hardware.rates import Values, grouped_share, tile_fill

# Without the grouped kernel, each block of rows costs each matmul the slices around it.
KERNELS_PER_BLOCK = 4
# A pass has one such loop for the matrices that lead into an expert, and one for the matrix that leads out.
LOOPS_A_PASS = 2
# Bytes for each entry of an FP8 weight gradient's operands: read again after its largest is known, then transposed.
FP8_PREPARATION = 4
# That loop rounds both operands at each use: it reads each entry twice and writes it, in so many more kernels.
FP8_ROUNDING_BYTES, FP8_ROUNDING_KERNELS = 5, 5


class Matmuls(NamedTuple):
    """Of one layer. Each is [pass, layout]."""

    dense_seconds: np.ndarray
    expert_seconds: np.ndarray
    kernels: np.ndarray


def layer_matmuls(layouts: Layouts, group: Layers, kernels: KernelRates) -> Matmuls:
    choices = layouts.choices
    first, places = distinct(choices.tp, choices.ep, layouts.tokens)

    def column(values: Values) -> np.ndarray:
        return np.broadcast_to(values, len(places))[first, None]

    # From here on, arrays are [distinct layout, matmul].
    tps = choices.tp[first].astype(int).tolist()
    by_tp = {tp: group.products_at(tp) for tp in set(tps)}
    product = jax.tree.map(lambda *each: np.array(each), *map(by_tp.get, tps))
    rows, tokens = jax.tree.map(column, group.rows), column(layouts.tokens)
    of_experts = product.m.per_row + product.k.per_row + product.n.per_row > 0
    dense = _dense_seconds(layouts, product, kernels, tokens) * ~of_experts
    grouped = np.zeros_like(dense)
    if of_experts.any():
        busiest = rows._replace(multiplied=rows.multiplied * column(experts.busiest_share(layouts)))
        here, in_fp8 = column(layouts.model.experts / choices.ep), layouts.config.train.precision == "fp8"
        grouped = _expert_seconds(product, kernels, busiest, here, in_fp8)
        grouped = (grouped + _sync_seconds(group, product, kernels, busiest, here)) * of_experts
    runs = np.array(product.runs)
    totals = np.array([(runs * each).sum(-1) for each in (dense, grouped, 1)]).transpose(0, 2, 1, 3)
    found = Matmuls(*group.averaged(lambda recompute: totals[:, :, recompute, places]))
    if _multiplies_in_fp8(layouts):  # What backward leaves to a separate weight pass has been widened again.
        speed_up = kernels.fp8_speed_up * kernels.fp8_gradient_share
        found.dense_seconds[-1] *= np.where(layouts.schedule_has("splits_backward"), speed_up, 1)
    return found


def head_seconds(layouts: Layouts, kernels: KernelRates) -> Values:
    """Of one micro-batch: for each chunk of tokens, the logits and the gradients of both their factors."""
    tokens, width, rows, size = layouts.loss_chunk_tokens, layouts.model.hidden, layouts.vocab_rows, layouts.itemsize
    first, places = distinct(tokens, rows)
    tokens, rows, tflops = tokens[first], rows[first], kernels.matmul_tflops * _speed_up(size)
    products = [(tokens, width, rows, size)] * layouts.runs_of("forward") + [(tokens, rows, width, size)]
    products += [(rows, tokens, width, 2 * FP32)] * layouts.head.like.trains
    seconds = sum(_seconds(kernels, tflops, (m, k, n), size, result) for m, k, n, result in products)
    return layouts.loss_chunks * np.asarray(seconds)[places]


def _sides(product: Product, tokens: Values, rows: Values) -> list[Values]:
    def side(extent: Extent) -> Values:
        return np.maximum(extent.fixed + extent.per_token * tokens + extent.per_row * rows, 1)

    return [side(extent) for extent in product[:3]]


def _speed_up(itemsize: Values) -> Values:
    return np.where(itemsize == FP32, 0.5, 1)  # fp32 runs as TF32.


def _seconds(kernels: KernelRates, tflops: Values, sides: tuple, operand_size: Values, result_size: Values) -> Values:
    m, k, n = sides
    moved = (m + n) * k * operand_size + m * n * result_size
    arithmetic = 2 * m * k * n / (tflops * 1e12 * tile_fill(kernels, 1, m, n))
    return np.maximum(arithmetic, moved / (kernels.memory_gbps * 1e9))


def _multiplies_in_fp8(layouts: Layouts) -> bool:
    """With a scale for each tile, FP8 runs at bf16's speed."""
    return layouts.config.train.precision == "fp8" and layouts.config.train.fp8_scaling == "tensor"


def _fp8_speed_up(product: Product, kernels: KernelRates) -> Values:
    return kernels.fp8_speed_up * kernels.fp8_gradient_share ** _is_of_backward(product)


def _is_of_backward(product: Product) -> Values:
    """Forward runs the others, under every kind of recomputation."""
    return np.asarray(product.runs[0][0]) == 0


def _dense_seconds(layouts: Layouts, product: Product, kernels: KernelRates, tokens: Values) -> Values:
    size, is_gradient = product.operand_itemsize, product.k.fixed == 0
    in_fp8 = (size < FP32) & _multiplies_in_fp8(layouts)
    speed_up: Values = np.where(in_fp8, _fp8_speed_up(product, kernels), _speed_up(size))
    tflops = kernels.matmul_tflops * speed_up
    m, k, n = _sides(product, tokens, 0)
    # A weight's gradient is read as well as written, since it joins a sum.
    plain = _seconds(kernels, tflops, (m, k, n), np.where(in_fp8, 1, size), product.result_itemsize * (1 + is_gradient))
    plain += in_fp8 * is_gradient * FP8_PREPARATION * (m + n) * k / (kernels.memory_gbps * 1e9)
    return np.where(product.is_exact, 2 * m * k * n / (kernels.exact_matmul_tflops * 1e12), plain)


def _expert_seconds(product: Product, kernels: KernelRates, rows: experts.Rows, here: Values, in_fp8: bool) -> Values:
    size, bandwidth, is_gradient = product.operand_itemsize, kernels.memory_gbps * 1e9, product.k.per_row > 0
    m, k, n = _sides(product, 0, rows.block)
    blocks, matrix = rows.multiplied / rows.block, m * k * n / rows.block
    of_rows = (m * k + k * n + m * n - matrix) * size
    moved = rows.parts * here * matrix * product.result_itemsize + blocks * of_rows
    depth, turned = np.where(is_gradient, m, k), _is_of_backward(product) & ~is_gradient
    share = grouped_share(rows.multiplied / rows.parts / here, depth, n, turned)
    fused = np.maximum(blocks * 2 * m * k * n / (share * kernels.grouped_matmul_tflops * 1e12), moved / bandwidth)
    # The loop copies each block's rows. For each expert it copies the matrix out, or its gradient in.
    of_experts = rows.parts * here * matrix * np.where(is_gradient, 3 * FP32, 2 * size)
    copies = (2 * blocks * of_rows + of_experts) / bandwidth
    waits = KERNELS_PER_BLOCK * kernels.kernel_us * 1e-6
    waits += in_fp8 * (FP8_ROUNDING_KERNELS * kernels.kernel_us * 1e-6 + FP8_ROUNDING_BYTES * (m + n) * k / bandwidth)
    written = product.result_itemsize * (1 + is_gradient)
    tflops = kernels.matmul_tflops * (_fp8_speed_up(product, kernels) if in_fp8 else _speed_up(size))
    one_block = _seconds(kernels, tflops, (m, k, n), size, written)
    # In FP8, a kernel of its own adds each block's gradient to the sum.
    waits += in_fp8 * is_gradient * (size + 2 * FP32) * matrix / bandwidth
    return np.where(rows.fused, fused, blocks * (one_block + waits) + copies)


def _sync_seconds(group: Layers, product: Product, kernels: KernelRates, rows: experts.Rows, here: Values) -> Values:
    """The host reads a loop's condition before each block, and after each expert's last. Its matmuls share the wait."""
    matrices = len(experts.matrices_of(group.layouts, group.group))
    reads = rows.multiplied / rows.block + rows.parts * here
    # A weight's gradient is made in the loop that makes the input's.
    return ~rows.fused * (product.k.per_row == 0) * LOOPS_A_PASS / matrices * reads * kernels.host_sync_us * 1e-6
