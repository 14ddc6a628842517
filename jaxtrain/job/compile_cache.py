"""Where JAX keeps compiled programs, and which jobs may load them."""

import math
import os
from collections.abc import Callable

from jaxtrain.files.paths import private_cache, real_path

# No program is ever written to this subfolder, so every process always misses. XLA keeps its tuning results there.
TUNING_ONLY = "tuning-only"


def configure(platform: str, processes: int, notify: Callable[[str], None]) -> None:
    """Call before anything is compiled."""
    import jax

    given = jax.config.values["jax_compilation_cache_dir"]
    if given == "":  # JAX's way to say no cache.
        return
    try:
        folder = given if given and "://" in given else str(real_path(given or private_cache("xla")))
    except OSError as error:
        notify(f"{error.filename}: {error.strerror}, so compiled programs are not cached. Set JAXTRAIN_CACHE.")
        return
    if _must_compile_together(platform, processes):
        if not folder.endswith(f"/{TUNING_ONLY}"):
            folder = f"{folder.rstrip('/')}/{TUNING_ONLY}"
            notify(f"All {processes} processes compile afresh; only their kernels' tuning is cached, in {folder}.")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    elif "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default of a second leaves out many small programs, which together delay the first step.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", folder)


def _must_compile_together(platform: str, processes: int) -> bool:
    """GPU processes share out the tuning of a program's kernels, and wait for ever for one that loaded it instead.

    Only rank 0 writes the cache. Even a shared folder cannot promise that all hit or all miss: hosts see a new file
    at different times, and another job may add one between their looks.
    """
    insists = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("1", "true", "t", "yes", "y", "on")
    return platform == "gpu" and processes > 1 and not insists
