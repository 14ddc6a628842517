"""These tests need XLA's GPU compiler, but no GPU. `make test-gpu-compiler` installs it and runs them."""

from jaxtrain.analysis import gpu_devices

collect_ignore_glob = [] if gpu_devices.has_cuda_plugin() else ["test_*.py"]
