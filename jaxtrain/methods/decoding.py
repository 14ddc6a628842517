"""Which kernel attends to the cache while sampling: the fused one, on a GPU where it agrees with its twin."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.kernels.attention import Options
from jaxtrain.kernels.cached_attention import CachedAttention, Sight, in_blocks
from jaxtrain.methods import libraries
from jaxtrain.methods.attention_check import TOLERANCE
from jaxtrain.methods.expert_check import worst_of_devices
from jaxtrain.parallel.placement import DTYPES

_RING = 640


def cached_attention_for(config: Config, mesh: Mesh) -> CachedAttention:
    """In fp32 the kernel would round to TF32."""
    wants_portable = config.train.precision == "fp32" or config.train.attention == "blockwise"
    if wants_portable or mesh.devices.flat[0].platform != "gpu" or libraries.lacks_triton():
        return in_blocks
    from jaxtrain.kernels.pallas_cached_attention import in_place

    return checked(in_place, mesh, config.model.head_dim, np.dtype(DTYPES[config.train.precision]))


@functools.cache
def checked(kernel: CachedAttention, mesh: Mesh, width: int, dtype: np.dtype) -> CachedAttention:
    """`kernel`, or else the portable one."""
    try:
        worst = worst_of_devices(functools.partial(errors_of, kernel), mesh, samples_for(width, dtype), {}).max()
        cause = None if worst <= TOLERANCE[dtype.name] else f"is off by {worst:.1%}"
    except Exception as error:  # An old GPU and a changed API each raise their own kind.
        cause = f"does not run here ({type(error).__name__}: {str(error).strip()[:200]})"
    if cause:
        warnings.warn(f"The fused kernel for sampling {cause}, so the slower portable one is used.", stacklevel=1)
    return in_blocks if cause else kernel


def samples_for(width: int, dtype: np.dtype) -> list[np.ndarray]:
    """A slot with one key, one that ends inside a block, a full ring, and one that sees only around the ring's end."""
    random = np.random.default_rng(0)
    q, (keys, values) = 3 * random.normal(size=(4, 6, width)), random.normal(size=(2, 4, 2, _RING, width))
    sight = [0, 200, 77, 10], [1, 201, _RING, _RING], [1, 201, 5000, 40]
    return [*(it.astype(dtype) for it in (q, keys, values)), *np.array(sight, np.int32)]


def errors_of(kernel: CachedAttention, q: Array, keys: Array, values: Array, *sight: Array) -> Array:
    given = q, keys, values, Sight(*sight), Options(soft_cap=30.0)
    pairs = zip(kernel(*given), in_blocks(*given), strict=True)
    return jnp.stack([jnp.linalg.norm(found - twin) / jnp.linalg.norm(twin) for found, twin in pairs])
