"""What a run minimises. An objective is one registered file; `docs/objectives.md` says how to add one."""

from jaxtrain.objectives.objective import (
    Arrays,
    Column,
    LiveModel,
    Objective,
    ReadRows,
    Score,
    Teacher,
    Total,
    Weighed,
)
from jaxtrain.objectives.registry import register
from jaxtrain.objectives.rewards import reward
from jaxtrain.settings.section import Section

__all__ = [
    "Arrays",
    "Column",
    "LiveModel",
    "Objective",
    "ReadRows",
    "Score",
    "Section",
    "Teacher",
    "Total",
    "Weighed",
    "register",
    "reward",
]
