"""What a run minimises. An objective is one registered file; `docs/objectives.md` says how to add one."""

from jaxtrain.objectives.objective import Arrays, Column, LiveModel, Objective, ReadRows, Score, Total, Weighed
from jaxtrain.objectives.registry import register
from jaxtrain.settings.section import Section

__all__ = ["Arrays", "Column", "LiveModel", "Objective", "ReadRows", "Score", "Section", "Total", "Weighed", "register"]
