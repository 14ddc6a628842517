"""Chooses how the experts' rows are exchanged and multiplied on the run's devices."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxtrain.config import Config
from jaxtrain.job.devices import groups_stay_inside_nodes, node_of
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.kernels.selection import HOPPER, does_not_run
from jaxtrain.parallel.exchange import in_blocks, ragged
from jaxtrain.parallel.expert_operations import ExpertMethods
from jaxtrain.parallel.expert_sizes import (
    HALVES_FROM_BYTES,
    PLAIN_BLOCKS,
    PLAIN_MATMULS_FROM_ROWS,
    WIDTH_MULTIPLE,
)
from jaxtrain.parallel.layout import Layout, zero_dimension
from jaxtrain.parallel.placement import DTYPES, Placement
from jaxtrain.step.expert_trials import Product, exchange_disagreement, grouped_disagreement

GPU_PLATFORMS = "gpu", "cuda"


def experts_for(config: Config, devices: Sequence[Any]) -> tuple[ExpertMethods, list[str]]:
    """The methods that are usually the fastest, and notices for the user. A run times the kernel's rivals too.

    Devices that are only described, for compiling, run no trial.
    """
    if devices[0].platform not in GPU_PLATFORMS or not products_of(config):
        return ExpertMethods(), []
    notices = []
    kernel: GroupedMatmul = BlockLoop()
    if rows_an_expert(config) >= PLAIN_MATMULS_FROM_ROWS:
        kernel = BlockLoop(PLAIN_BLOCKS)
    elif cause := _why_not_mosaic(config, devices):
        notices.append(f"The experts' grouped matmul kernel {cause}. Using a slower loop of plain matmuls.")
    else:
        kernel = mosaic_kernel(config.mesh.ep)
        if config.train.precision == "fp8":
            notices.append("The experts' matmuls run in bf16: their grouped kernel has no FP8 form.")

    if config.mesh.ep == 1:
        return ExpertMethods(kernel), notices
    if not _exchanges_inside_nodes(config, devices):
        return ExpertMethods(kernel, in_blocks, HALVES_FROM_BYTES), notices
    cause = _failure(lambda: _try_ragged(config, devices))
    if cause:
        notices.append(f"The ragged all-to-all {cause}. Using all-to-alls of a fixed size.")
    return ExpertMethods(kernel, in_blocks if cause else ragged, HALVES_FROM_BYTES), notices


def rivals_of(usual: GroupedMatmul, config: Config, devices: Sequence[Any]) -> list[GroupedMatmul]:
    """The other kernels that work here. FP8 has none, since only the loop multiplies in it."""
    if config.train.precision == "fp8":
        return []
    if not isinstance(usual, BlockLoop):
        return [BlockLoop()]
    was_tried = rows_an_expert(config) < PLAIN_MATMULS_FROM_ROWS
    return [] if was_tried or _why_not_mosaic(config, devices) else [mosaic_kernel(config.mesh.ep)]


def products_of(config: Config) -> collections.Counter[Product]:
    """How often one micro-batch runs each, over all layers."""
    products: collections.Counter[Product] = collections.Counter()
    for split in Layout(config).splits.values():
        if split.weight.role == "expert":
            shape, dtype = split.working_shape[-3:], DTYPES[config.train.precision]
            rows, hidden_axis = round(rows_an_expert(config) * shape[0]), (zero_dimension(split.weight) or 2) - 1
            products[Product(rows, shape, hidden_axis, dtype)] += split.weight.shape[0]
    return products


def rows_an_expert(config: Config) -> float:
    """In one micro-batch, under even routing."""
    tokens = config.micro_batch * config.data.seq_len * config.mesh.ep / config.mesh.cp
    return tokens * config.model.top_k / config.model.experts


def mosaic_kernel(ep: int = 1) -> GroupedMatmul:
    # Imported late: Pallas is slow to load, and may have changed in a later JAX.
    from jaxtrain.kernels.mosaic_grouped_matmul import MosaicGroupedMatmul

    # Over `ep`, the rounds' gradients are summed in the weights' own type.
    return MosaicGroupedMatmul(fp32_gradients=ep == 1)


def is_hopper(device: Any) -> bool:
    """Later GPUs have other tensor-core instructions."""
    return float(getattr(device, "compute_capability", 0)) == HOPPER


def _exchanges_inside_nodes(config: Config, devices: Sequence[Any]) -> bool:
    """For a ragged exchange across nodes, XLA first sends each of the others a rank's whole buffer, used or not."""
    nodes = list(map(node_of, devices)) if _are_present(devices) else [device.process_index for device in devices]
    return groups_stay_inside_nodes(config.mesh.ep * config.mesh.cp * config.mesh.tp, nodes)


def _are_present(devices: Sequence[Any]) -> bool:
    return devices[0] in jax.devices()


def _try_ragged(config: Config, devices: Sequence[Any]) -> str | None:
    return exchange_disagreement(ragged, Placement(Layout(config), devices).mesh) if _are_present(devices) else None


def _why_not_mosaic(config: Config, devices: Sequence[Any]) -> str | None:
    widths = {width for product in products_of(config) for width in product.shape[1:]}
    return _kernel_limit(config, devices[0], widths) or _failure(lambda: _try_kernel(config, widths, devices))


def _kernel_limit(config: Config, device: Any, widths: set[int]) -> str | None:
    if not is_hopper(device):
        return "needs a Hopper GPU"
    if config.train.precision == "fp32":
        return "needs train.precision=bf16, fp16 or fp8"
    if odd := sorted(width for width in widths if width % WIDTH_MULTIPLE):
        return f"needs widths that are multiples of {WIDTH_MULTIPLE} on each GPU, not {odd[0]}"
    return None


def _try_kernel(config: Config, widths: set[int], devices: Sequence[Any]) -> str | None:
    kernel, check = mosaic_kernel(config.mesh.ep), _are_present(devices)
    # Small widths that are tiled as the model's are, and long enough for the kernel's pipeline to wrap around.
    small = sorted(384 + width % (2 * WIDTH_MULTIPLE) for width in widths)
    return grouped_disagreement(kernel, DTYPES[config.train.precision], small[0], small[-1], devices) if check else None


def _failure(trial: Callable[[], str | None]) -> str | None:
    try:
        return trial()
    except Exception as error:  # A missing library, a refused collective and a changed API each raise their own kind.
        return does_not_run(error)
