"""What the devices have left at this moment."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxtrain.engine.starting import host_memory
from jaxtrain.job import coordination


def free_bytes(devices: Sequence[Any]) -> float:
    """On the fullest of them. Every process makes this call."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    hosts = coordination.hosts()
    of_host = host_memory.available_bytes() / max(len(own), 1) / hosts.count(hosts[jax.process_index()])
    statistics = (device.memory_stats() or {} for device in own)
    free = [it["bytes_limit"] - it["bytes_in_use"] if "bytes_limit" in it else of_host for it in statistics]
    return min(each for theirs in coordination.gather(free) for each in theirs)
