"""A checksum of each adapter's values. It shows them whole even if the optimizer's arrays in their files are not."""

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxtrain.checkpoints.arrays import open_array
from jaxtrain.checkpoints.folders import ARRAYS, Checkpoint
from jaxtrain.checkpoints.snapshot import HostShards
from jaxtrain.errors import InputError
from jaxtrain.job.team import Team


def sums_of(arrays: Mapping[str, HostShards], team: Team) -> dict[str, int]:
    """Every process must call it, with its own shards of the same arrays."""
    own = {key: sum(_sum(values) for _, values in array.shards) for key, array in arrays.items()}
    everyone = team.gather(own) if own else []
    return {key: sum(sums[key] for sums in everyone) for key in own}


def with_whole_adapters(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint, with no more need to check its arrays' files, if its adapters are as they were saved."""
    trusted = dataclasses.replace(checkpoint, unchecked=checkpoint.unchecked - {ARRAYS})
    sums = checkpoint.manifest.get("adapter_sums")
    with contextlib.suppress(InputError):
        if sums and all(_sum(open_array(trusted, key)(())) == total for key, total in sums.items()):
            return trusted
    return None


def _sum(values: np.ndarray) -> int:
    """Of the bits of fp32 values, so it does not depend on how they are sharded."""
    return int(values.view(np.uint32).sum(dtype=np.uint64))
