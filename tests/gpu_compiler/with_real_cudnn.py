"""Prints cuDNN's workspaces for a described H100, and those that jaxtrain prices. It needs a process of its own."""

import json

from benchmarks import real_cudnn

real_cudnn.pretend_to_have("h100")

from benchmarks.real_cudnn import workspaces  # noqa: E402
from jaxtrain.analysis import gpu_devices  # noqa: E402
from jaxtrain.engine import gpu_target  # noqa: E402

(device,), options = gpu_devices.described_devices("h100", 1), real_cudnn.COMPILER_OPTIONS | gpu_target.SKIP_POLISHING
cases = [(call, True, False) for call in workspaces.CALLS.values()]
cases += [(workspaces.CALLS["Llama-3 8B"], *how) for how in ((False, False), (True, True))]
print(json.dumps([workspaces.compiled_and_priced(call, device, *how, **options) for call, *how in cases]))
