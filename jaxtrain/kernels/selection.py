"""Choose the attention kernel. A fused one is used only after it agrees with the portable one on this device."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence

import jax

from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import AttentionKernel, Use
from jaxtrain.kernels.attention_trials import disagreement, reduced
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention

FASTEST_FIRST = ("cudnn", "pallas")
PORTABLE = BlockwiseAttention.name
HOPPER = 9.0  # The compute capability of an H100.
PORTABLE_COSTS = "It is several times slower: by estimate, llama3-1b on an H100 falls from 55% MFU to 23%."


def choose_attention(
    requested: str, platform: str, uses: Sequence[Use], check: bool = True, compute_capability: float = HOPPER
) -> tuple[AttentionKernel, list[str]]:
    """The kernel that `train.attention` means here, and notices for the user.

    `check=False` skips the trial run, for lowering or compiling with no device.
    """
    failures: list[str] = []
    name = next(usable(requested, platform, uses, failures, check, compute_capability))
    return build(name), notices(failures, name)


def usable(
    requested: str, platform: str, uses: Sequence[Use], failures: list[str], check: bool, compute_capability: float
) -> Iterator[str]:
    """The kernels that `train.attention` allows and that work here, usually fastest first. Adds to `failures`."""
    on_gpu = platform in ("gpu", "cuda")

    def problem(name: str) -> str | None:
        return next(filter(None, (_try_out(name, reduced(use)) for use in uses)), None) if check else None

    if requested in FASTEST_FIRST:
        if cause := (limit(requested, uses, compute_capability) or problem(requested)) if on_gpu else "needs a GPU":
            raise InputError(f"train.attention={requested} {cause}. train.attention=auto would work.")
        yield requested
        return
    if requested == "auto" and on_gpu:
        if cause := why_none_applies(uses, compute_capability):
            failures.append(cause)
        for name in FASTEST_FIRST:
            if limit(name, uses, compute_capability):
                continue
            if cause := problem(name):
                failures.append(f"The {name} attention kernel {cause}.")
            else:
                yield name
    yield PORTABLE


def notices(failures: Sequence[str], chosen: str) -> list[str]:
    lines = [f"{failure} Using {chosen} attention." for failure in failures]
    if lines and chosen == PORTABLE:
        lines[-1] += f" {PORTABLE_COSTS}"
    return lines


def why_none_applies(uses: Sequence[Use], compute_capability: float = HOPPER) -> str | None:
    limits = {name: limit(name, uses, compute_capability) for name in FASTEST_FIRST}
    causes = "; ".join(f"{name} {cause}" for name, cause in limits.items())
    return f"No fused attention kernel applies: {causes}." if all(limits.values()) else None


def limit(name: str, uses: Sequence[Use], compute_capability: float = HOPPER) -> str | None:
    """Why this fused kernel cannot serve all of `uses`, if it cannot."""
    return next(filter(None, (_limit(name, use, compute_capability >= HOPPER) for use in uses)), None)


def _limit(name: str, use: Use, is_hopper: bool) -> str | None:
    widest = 128 if name == "cudnn" and not is_hopper else 256
    for width, shown in ((use.head_dim, "model.head_dim="), (use.value_dim, "values of ")):
        if width > widest:
            return f"takes heads of up to {widest}, not {shown}{width}"
        if name == "cudnn" and width % 8:
            return f"needs a multiple of 8, not {shown}{width}"
    if name == "pallas":
        return None if has_triton() else f"needs Pallas's Triton backend, which JAX {jax.__version__} lacks"
    if use.dtype == "float32":
        return "needs train.precision=bf16, fp16 or fp8"
    if use.options.soft_cap is not None:
        return "takes no soft cap"
    if is_hopper:
        return None
    if use.value_dim != use.head_dim:
        return "takes no values of another width on GPUs before Hopper"
    if use.halo:
        return "takes a window across cp only with parallel.context=ulysses on GPUs before Hopper"
    return "takes one document a row (data.packing=false) on GPUs before Hopper" if use.many_documents else None


def has_triton() -> bool:
    """JAX 0.12.2 removes the backend that the `pallas` kernel is written for."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def build(name: str) -> AttentionKernel:
    return BlockwiseAttention() if name == PORTABLE else _build(name)


def _build(name: str) -> AttentionKernel:
    # Imported late: Pallas is slow to load, and either may be missing from a later JAX.
    if name == "cudnn":
        from jaxtrain.kernels.cudnn_attention import CudnnAttention

        return CudnnAttention()
    from jaxtrain.kernels.pallas_attention import PallasAttention

    return PallasAttention()


def does_not_run(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"does not run here ({type(error).__name__}: {first_line})"


@functools.cache
def _try_out(name: str, use: Use) -> str | None:
    try:
        return disagreement(_build(name), use)
    except Exception as error:  # A missing library, an old GPU and a changed private API each raise their own kind.
        return does_not_run(error)
