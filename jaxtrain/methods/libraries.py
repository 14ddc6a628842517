"""The optional libraries whose kernels compete with jaxtrain's own."""

import importlib.util

import jax
from jax._src.lib import cuda_versions

# With an older cuDNN or cuBLAS, XLA makes the weights' gradient by multiplying every row by every expert.
RAGGED_DOT_CUDNN, RAGGED_DOT_CUBLAS = 9_24_00, 13_05_00


def lacks_tokamax() -> str | None:
    if importlib.util.find_spec("tokamax"):
        return None
    return "needs the tokamax extra: pip install '.[tokamax]' in jaxtrain's folder, with Python 3.12 or later"


def lacks_triton() -> str | None:
    """JAX 0.12.2 removes it."""
    has_it = importlib.util.find_spec("jax.experimental.pallas.triton")
    return None if has_it else f"needs Pallas's Triton backend, which JAX {jax.__version__} lacks"


def lacks_ragged_dot() -> str | None:
    has_it = (
        jax.__version_info__ >= (0, 11)
        and cuda_versions is not None
        and cuda_versions.cublas_build_version() >= RAGGED_DOT_CUBLAS
        and cuda_versions.cudnn_get_version() >= RAGGED_DOT_CUDNN
    )
    return None if has_it else "needs JAX 0.11 or later, built with cuBLAS 13.5 or later, and cuDNN 9.24 or later"
