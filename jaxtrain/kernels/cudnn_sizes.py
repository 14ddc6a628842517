"""The widths, slots and workspace of cuDNN's attention. The kernel calls this with numbers, the planner with arrays.

The figures were read off cuDNN 9.26's compiled calls, and `tests/gpu_compiler` holds them to it.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

HOPPER, BLACKWELL = 9.0, 10.0  # Compute capabilities.
# Before JAX 0.12, backward takes a whole row of workspace for each slot, however few tokens the slot holds.
WORKSPACE_FOR_EACH_SLOT = jax.__version_info__ < (0, 12)
WORKSPACE_BUDGET = 2 * 2**30
# cuDNN takes a bound of 1 as "not packed".
FEWEST_SLOTS = 2


def padded_widths(head_dim: int, value_dim: int, packed: bool, capability: float) -> tuple[int, int]:
    """The head widths of the keys and of the values, after padding for cuDNN."""
    widths = head_dim, value_dim
    if packed:
        # Keys and values share their offsets, which count elements. Other multiples get a workspace for each slot.
        widths = (-(-max(widths) // 16) * 16,) * 2
    # Above 128, Blackwell's kernels take only these two shapes.
    return (256, 256) if capability >= BLACKWELL and max(widths) > 128 and widths != (192, 128) else widths


def slots_per_row(length: Any, causal: bool) -> Any:
    """How many documents of a packed row one call takes. Each costs a row of log-sum-exp, so long rows get fewer."""
    # Two pieces of a row share at most one document.
    return np.maximum(4, np.minimum(length // 512, 2**17 // length)) if causal else FEWEST_SLOTS


class Call(NamedTuple):
    """The shapes of one call, with its widths padded."""

    rows: Any
    length: Any
    heads: Any
    kv_heads: Any
    head_dim: int
    value_dim: int

    def backward_slots(self, causal: bool) -> Any:
        """Backward's `slots_per_row`. If each slot costs workspace, it takes fewer slots and runs more rounds."""
        usual = slots_per_row(self.length, causal)
        if not WORKSPACE_FOR_EACH_SLOT:
            return usual
        return np.clip(WORKSPACE_BUDGET // self.workspace_bytes(0), FEWEST_SLOTS, usual)

    def workspace_bytes(self, slots: Any, stores_scores: bool = False) -> Any:
        """Backward's workspace. `slots` is 0 for rows that are not packed. See `stores_scores`."""
        copies, shares_keys = np.maximum(slots, 1), self.heads > self.kv_heads
        # The queries' gradient is summed in fp32, and each query head has its own share of the keys' and the values'.
        queries = 0 if stores_scores else 4 * self.head_dim
        keys = shares_keys * 2 * (self.head_dim + self.value_dim)
        sums = copies * (queries + keys) if WORKSPACE_FOR_EACH_SLOT else queries + keys * np.where(slots, 2, 1)
        return self.rows * self.length * self.heads * (sums + copies * (4 + stores_scores * 2 * self.length))


def stores_scores(deterministic: bool, capability: float) -> bool:
    """Before Blackwell, a deterministic backward writes out the gradient of every score of every slot."""
    return deterministic and capability < BLACKWELL
