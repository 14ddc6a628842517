"""The attention kernels, and which of them can serve a model on a GPU."""

import functools
from collections.abc import Sequence

from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.attention import AttentionKernel, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.cudnn_sizes import HOPPER
from jaxtrain.kernels.wide_heads import WIDEST_FUSED, is_too_wide
from jaxtrain.methods import attention_check, libraries
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel.traced.attention_uses import across, attention_uses

PORTABLE = Method(BlockwiseAttention.name, BlockwiseAttention)
# cuDNN's offsets into packed rows are 32-bit.
MOST_PACKED_ENTRIES = 2**31 - 1


def uses_of(config: Config) -> list[Use]:
    """`config` is resolved."""
    rows = rows_hold_many_documents(config), config.micro_batch, config.data.seq_len
    whole = attention_uses(config.model, config.train.precision, *rows, config.mesh.tp)
    return [part for use in whole for part in across(use, config.mesh.cp, config.parallel.context)]


def contest(uses: Sequence[Use], capability: float, deterministic: bool) -> Contest:
    """`capability` is the GPU's compute capability. One kernel must serve all of `uses` but the too wide."""
    notices, narrow = [], [use for use in uses if not is_too_wide(use.head_dim, use.value_dim)]
    if 0 < len(narrow) < len(uses):
        widest, uses = max(max(use.head_dim, use.value_dim) for use in uses), narrow
        notices.append(
            f"No fused kernel takes attention's heads of {widest}. Only those layers run {PORTABLE.name}, which is "
            "several times slower."
        )

    def method(name: str, only_if_faster: bool = False) -> Method:
        limits = (_LIMITS[name](use, capability) for use in uses)
        return Method(
            name, functools.partial(build, name, capability), next(filter(None, limits), None), only_if_faster
        )

    fused = [method("cudnn"), method("pallas")]
    if cudnn_sizes.stores_scores(deterministic, capability):
        fused.reverse()
    if all(each.limit for each in fused):
        causes = "; ".join(f"{each.name} {each.limit}" for each in fused)
        notices.append(f"No fused attention kernel applies: {causes}. {PORTABLE.name} is several times slower.")
    check = functools.partial(_disagreement, tuple(dict.fromkeys(map(attention_check.reduced, uses))))
    methods = [*fused, method("tokamax", only_if_faster=True), PORTABLE]
    return Contest("attention", "train.attention", methods, PORTABLE, notices=tuple(notices), check=check)


def _disagreement(uses: Sequence[Use], lineup: Lineup, mesh: Mesh) -> str | None:
    return next(filter(None, (attention_check.disagreement(lineup.attention, use) for use in uses)), None)


def _width_limit(use: Use, widest: int, multiple: int = 1) -> str | None:
    for width, shown in ((use.head_dim, "model.head_dim="), (use.value_dim, "values of ")):
        if width > widest:
            return f"takes heads of up to {widest}, not {shown}{width}"
        if width % multiple:
            return f"needs a multiple of {multiple}, not {shown}{width}"
    return None


def _precision_limit(use: Use) -> str | None:
    return "needs train.precision=bf16, fp16 or fp8" if use.dtype == "float32" else None


def _cudnn_limit(use: Use, capability: float) -> str | None:
    if cause := _width_limit(use, 256 if capability >= HOPPER else 128, 8) or _precision_limit(use):
        return cause
    if use.options.soft_cap is not None:
        return "takes no soft cap"
    if capability >= HOPPER:
        width = cudnn_sizes.padded_widths(use.head_dim, use.value_dim, True, capability)[0]
        entries = use.rows * (use.length + use.halo) * use.heads * width
        if use.many_documents and entries > MOST_PACKED_ENTRIES:
            return f"takes under 2³¹ entries of packed queries a pass, not {entries:,}"
        return None
    if use.value_dim != use.head_dim:
        return "takes no values of another width on GPUs before Hopper"
    if use.halo:
        return "takes a window across cp only with parallel.context=ulysses on GPUs before Hopper"
    return "takes one document a row (data.packing=false) on GPUs before Hopper" if use.many_documents else None


def _pallas_limit(use: Use, capability: float) -> str | None:
    return libraries.lacks_triton() or _width_limit(use, WIDEST_FUSED)


def _tokamax_limit(use: Use, capability: float) -> str | None:
    return libraries.lacks_tokamax() or _width_limit(use, WIDEST_FUSED) or _precision_limit(use)


_LIMITS = {"cudnn": _cudnn_limit, "pallas": _pallas_limit, "tokamax": _tokamax_limit}


def build(name: str, capability: float) -> AttentionKernel:
    if name == "cudnn":
        from jaxtrain.kernels.cudnn_attention import CudnnAttention

        return CudnnAttention(capability)
    if name == "tokamax":
        from jaxtrain.kernels.tokamax_attention import TokamaxAttention

        return TokamaxAttention()
    from jaxtrain.kernels.pallas_attention import PallasAttention

    return PallasAttention()
