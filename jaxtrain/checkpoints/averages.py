"""The weights that `convert` exports: one checkpoint's, their running average, or the mean over checkpoints."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrain.checkpoints.arrays import open_unmerged, open_weight
from jaxtrain.checkpoints.folders import Checkpoint


@dataclasses.dataclass(frozen=True)
class ChosenWeights:
    checkpoint: Checkpoint
    """The latest, which gives the settings and the tokenizer."""
    earlier: Sequence[Checkpoint] = ()
    ema: bool = False

    def merged(self, name: str) -> Callable[[Any], np.ndarray]:
        """A reader of regions. Adapters are merged first, since a mean of products is no product of means."""
        read = open_weight(self.checkpoint, name, self.ema)
        return functools.partial(self._mean, name, read) if self.earlier else read

    def unmerged(self, name: str) -> np.ndarray:
        return open_unmerged(self.checkpoint, name, self.ema)(())

    def _mean(self, name: str, read: Callable[[Any], np.ndarray], region: Any) -> np.ndarray:
        total = read(region).astype(np.float64)
        for checkpoint in self.earlier:  # Opened anew, since each open array keeps a cache.
            total += open_weight(checkpoint, name, self.ema)(region).astype(np.float64)
        return (total / (1 + len(self.earlier))).astype(np.float32)
