"""Lets XLA compile cuDNN's own attention on a machine with no GPU, behind a driver that does nothing.

It needs a C compiler and the `gpu-compiler` extra, which holds cuDNN to a release that accepts such a driver.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxtrain.analysis import gpu_devices
from jaxtrain.job import xla

COMPILER_OPTIONS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}


def pretend_to_have(target: str) -> None:
    """Call before JAX is imported: whatever is loaded first under a library's name serves the whole process."""
    if "jax" in sys.modules:
        raise RuntimeError("JAX has already loaded CUDA's libraries.")
    _load("driver.c", "libcuda.so.1")
    if xla.JAX_VERSION < (0, 12):
        gpu = gpu_devices.GPUS[target]
        _load("runtime.c", "libcudart.so.12").describe(gpu.capability, gpu.cores)


def _load(source: str, name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, name)
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", library, Path(__file__).with_name(source)]
        subprocess.run(build, check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
