"""A cost often depends on only a few settings, so it is computed once for each distinct combination of them."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxtrain.parallel.costing.layouts import Values


def distinct(*columns: Values) -> tuple[np.ndarray, np.ndarray]:
    """The first layout with each combination of these whole numbers, and each layout's index among those."""
    whole = np.array(columns, int)
    _, first, places = np.unique(np.ravel_multi_index(tuple(whole), whole.max(1) + 1), True, True)
    return first, places


def looked_up(find: Callable[..., Sequence[float]], *columns: Values) -> np.ndarray:
    """[result, layout], calling `find` once for each combination."""
    first, places = distinct(*columns)
    return np.array([find(*row) for row in np.array(columns, int)[:, first].T.tolist()], float).T[:, places]
