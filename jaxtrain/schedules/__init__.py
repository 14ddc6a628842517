"""Pipeline schedules as data, and the one simulator that checks them. Nothing here imports JAX."""

from jaxtrain.schedules.drawing import draw
from jaxtrain.schedules.registry import NAMES, build, check, default_chunks, placement
from jaxtrain.schedules.simulator import BrokenTable, Durations, Simulation, idle_fraction, simulate
from jaxtrain.schedules.slots import Slots, assign_slots
from jaxtrain.schedules.table import Action, Ends, Table, TickWork

__all__ = [
    "NAMES",
    "Action",
    "BrokenTable",
    "Durations",
    "Ends",
    "Simulation",
    "Slots",
    "Table",
    "TickWork",
    "assign_slots",
    "build",
    "check",
    "default_chunks",
    "draw",
    "idle_fraction",
    "placement",
    "simulate",
]
