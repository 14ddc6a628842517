"""How large the experts' buffers are. The step calls this with numbers, and the planner with arrays of them.

A token travels once to each rank that holds any of its experts. There it becomes one row for each of those experts.
"""

from typing import Any, NamedTuple

import numpy as np

MOST_HEADROOM = 1.6
HEAVIEST, LIGHTEST = 1.5, 0.5
# A later round carries this share of what the first can. Most overflows are a few tokens of a few pairs of ranks.
LATER_SHARE = 0.25
# On a GPU, a wide expert with this many rows multiplies them in this many plain matmuls, at cuBLAS's full speed.
PLAIN_MATMULS_FROM_ROWS, PLAIN_BLOCKS = 16384, 8
# Below this harmonic mean of its two widths, copying each block's rows costs more than cuBLAS gains.
PLAIN_MATMULS_FROM_WIDTH = 2800


class Buffers(NamedTuple):
    """Of one rank, for one round of the exchange."""

    even: Any
    """The tokens that it gets from each rank under even routing."""
    block: Any
    """The most that it can get from each."""
    rows: Any


def headroom(experts_here: Any) -> Any:
    """A rank's capacity, as a multiple of its load under even routing. More experts on a rank even its load out."""
    return np.minimum(1 + experts_here**-0.5, MOST_HEADROOM)


def updates_a_peer(ranks: Any) -> Any:
    """The pieces of a ragged all-to-all. XLA gives each one thread block, and filling NVLink takes hundreds."""
    return np.maximum(32, 256 // ranks)


def skewed_loads(experts: int, layers: int) -> np.ndarray:
    """What estimates assume, [layer, expert]: multiples of the even load, falling linearly in a seeded order."""
    random, loads = np.random.default_rng(0), np.linspace(HEAVIEST, LIGHTEST, experts)
    return np.array([random.permutation(loads) for _ in range(layers)])


def busiest_shares(experts: int, ranks: int, layers: int) -> tuple[float, ...]:
    """For each layer, the most rows that a rank gets under `skewed_loads`, over the even share."""
    return tuple(skewed_loads(experts, layers).reshape(layers, ranks, -1).mean(2).max(1).tolist())


def first_round(tokens: Any, choices: int, experts: int, ranks: Any) -> Buffers:
    here = experts / ranks
    missed = np.prod([np.maximum(1 - here / max(experts - taken, 1), 0) for taken in range(choices)], 0)
    even = tokens * (1 - missed)
    return Buffers(even, _whole(np.minimum(tokens, headroom(here) * even)), _whole(headroom(here) * tokens * choices))


def takes_plain_matmuls(rows_an_expert: Any, k: Any, n: Any) -> Any:
    """Whether a GPU usually runs a loop of them, and not the grouped kernel."""
    return (rows_an_expert >= PLAIN_MATMULS_FROM_ROWS) & (2 * k * n / (k + n) >= PLAIN_MATMULS_FROM_WIDTH)


def _whole(rows: Any) -> Any:
    """Rounded up, ignoring float error."""
    return np.ceil(rows - 1e-6).astype(int)
