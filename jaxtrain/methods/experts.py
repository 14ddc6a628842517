"""The ways to multiply the experts' rows and to exchange them, and which of them can serve a run on a GPU."""

import functools
from typing import Any

from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.kernels.blocks import WIDTH_MULTIPLE
from jaxtrain.kernels.cudnn_sizes import HOPPER
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.kernels.ragged_dot import RaggedDot
from jaxtrain.methods import expert_check, libraries
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.parallel.expert.exchange import Exchange
from jaxtrain.parallel.expert.sizes import PLAIN_BLOCKS, takes_plain_matmuls
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import DTYPES


def matrix_widths(config: Config) -> set[int]:
    """Of the experts' matrices on one GPU. Empty if the model has none."""
    splits = Layout(config).splits.values()
    return {width for split in splits if split.weight.role == "expert" for width in split.working_shape[-2:]}


def grouped_matmul_contest(config: Config, capability: float) -> Contest:
    precision, notices = config.train.precision, []
    in_16_bits = "needs train.precision=bf16, fp16 or fp8" if precision == "fp32" else None
    # Later GPUs have other tensor-core instructions.
    mosaic_limit = "needs a Hopper GPU" if capability != HOPPER else in_16_bits
    # Over `ep`, the rounds' gradients are summed in the weights' own type.
    mosaic = Method("mosaic", functools.partial(mosaic_kernel, fp32_gradients=config.mesh.ep == 1), mosaic_limit)
    rivals = [
        Method("tokamax", _tokamax_kernel, libraries.lacks_tokamax() or in_16_bits, only_if_faster=True),
        Method("cudnn", lambda: RaggedDot("cudnn"), libraries.lacks_ragged_dot() or in_16_bits, only_if_faster=True),
    ]
    widths = matrix_widths(config)
    if takes_plain_matmuls(_rows_an_expert(config), min(widths), max(widths)):
        loop = Method(BlockLoop.name, lambda: BlockLoop(PLAIN_BLOCKS))
        methods = [loop, mosaic, *rivals]
    else:
        loop = Method(BlockLoop.name, BlockLoop)
        methods = [mosaic, *rivals, loop]
        if mosaic_limit:
            notices.append(f"The experts' grouped matmul kernel {mosaic_limit}. A loop of plain matmuls is slower.")
    if precision == "fp8" and config.train.grouped_matmul == "auto":
        # Of these only the loop multiplies in FP8, and a timing must not decide a run's precision.
        in_bf16 = methods[0] is mosaic and not mosaic_limit
        methods = [mosaic, *rivals] if in_bf16 else [loop]
        notices += ["The experts' matmuls run in bf16. train.grouped_matmul=mosaic_fp8 runs them in FP8."] * in_bf16
    if config.train.grouped_matmul == "mosaic_fp8":
        limit = mosaic_limit if config.holds_fp8_weights else "needs train.precision=fp8, with one scale a tensor"
        methods = [Method("mosaic_fp8", functools.partial(_fp8_kernel, fp32_gradients=config.mesh.ep == 1), limit)]
    check = functools.partial(_check_grouped_matmul, config)
    return Contest("grouped_matmul", "train.grouped_matmul", methods, loop, notices=tuple(notices), check=check)


def exchange_contest(config: Config, node_ranks: int) -> Contest:
    """`node_ranks` of an `ep` group share each node."""
    blocks, is_inside = Method("blocks", Exchange), node_ranks == config.mesh.ep
    ragged = Method("ragged", lambda: Exchange(ragged=True), only_if_faster=True)
    two_level = Method("two_level", lambda: Exchange(node_ranks=node_ranks), two_level_limit(config, node_ranks))
    # Across nodes, XLA's ragged exchange first sends each of the others a rank's whole buffer, used or not.
    is_offered = is_inside or config.parallel.exchange == ragged.name
    # With one choice, a token crosses the network once in any case.
    first = [two_level, blocks] if config.model.top_k > 1 else [blocks, two_level]
    return Contest("exchange", "parallel.exchange", first + [ragged] * is_offered, blocks, check=_check_exchange)


def two_level_limit(config: Config, node_ranks: int) -> str | None:
    if 1 < node_ranks < config.mesh.ep:
        return None
    return "needs groups of ep that span several nodes, with the same number of ranks, at least 2, in each"


def mosaic_kernel(**settings: Any) -> GroupedMatmul:
    from jaxtrain.kernels.mosaic_grouped_matmul import MosaicGroupedMatmul

    return MosaicGroupedMatmul(**settings)


def _fp8_kernel(**settings: Any) -> GroupedMatmul:
    from jaxtrain.kernels.mosaic_fp8_grouped_matmul import MosaicFp8GroupedMatmul

    return MosaicFp8GroupedMatmul(**settings)


def _check_grouped_matmul(config: Config, lineup: Lineup, mesh: Mesh) -> str | None:
    # Small widths that are tiled as the model's are, and long enough for a kernel's pipeline to wrap around.
    small = sorted(384 + width % (2 * WIDTH_MULTIPLE) for width in matrix_widths(config))
    sizes = DTYPES[config.train.precision], small[0], small[-1]
    return expert_check.grouped_disagreement(lineup.grouped_matmul, *sizes, mesh, lineup.compiler_options)


def _check_exchange(lineup: Lineup, mesh: Mesh) -> str | None:
    return expert_check.exchange_disagreement(lineup.exchange, mesh)


def _tokamax_kernel() -> GroupedMatmul:
    import tokamax

    return RaggedDot("tokamax", tokamax.ragged_dot_general)


def _rows_an_expert(config: Config) -> float:
    """In one micro-batch, under even routing."""
    tokens = config.micro_batch * config.data.seq_len * config.mesh.ep / config.mesh.cp
    return tokens * config.model.top_k / config.model.experts
