"""Finds the collectives and the large kernels in a traced pass, with a rough duration for each.

The durations are an H100's. They only decide what runs beside what, for which their ratios are enough.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxtrain.kernels.flop_labels import attention_flops, grouped_flops
from jaxtrain.parallel import collectives
from jaxtrain.parallel.overlap.pairing import Task, TaskSet
from jaxtrain.tracing.equations import MATMULS, inputs_of, matmul_flops, outputs_of, variables

Equations = list[JaxprEqn]
FLOPS_PER_S = {"fp32": 50e12, "fp16": 720e12, "bf16": 720e12, "fp8": 1150e12}
ATTENTION_FLOPS_PER_S, EXPERT_FLOPS_PER_S = 520e12, 400e12
GPUS_A_NODE, NODE_BYTES_PER_S, PORT_BYTES_PER_S, LATENCY_S, HOP_S = 8, 300e9, 45e9, 20e-6, 3e-6
# A shorter collective is left to XLA, which may merge it with another.
LEAST_PAIRED_S = 25e-6


class Tasks(NamedTuple):
    tasks: tuple[Task, ...]
    bodies: list[Equations]
    needs: dict[Any, TaskSet]
    """For each variable, the tasks that it depends on."""


def find_tasks(eqns: Equations, precision: str) -> Tasks:
    tasks: list[Task] = []
    bodies: list[Equations] = []
    needs: dict[Any, TaskSet] = {}
    for body in _units(eqns):
        needed = functools.reduce(operator.or_, (needs.get(var, 0) for var in inputs_of(body)), 0)
        communicates = any(map(collectives.communicates, body))
        seconds = _collective_seconds(body[0]) if communicates else _kernel_seconds(body[0], precision)
        is_brief = communicates and 0 < seconds < LEAST_PAIRED_S
        if (communicates or seconds) and not is_brief:
            bodies.append(body)
            tasks.append(Task(communicates, round(1e9 * seconds), needed))
            needed |= 1 << len(tasks) - 1
        needs.update(dict.fromkeys(outputs_of(body), needed))
    return Tasks(tuple(tasks), bodies, needs)


def _units(eqns: Equations) -> Iterator[Equations]:
    """Each call of attention, and each other equation alone."""
    for flops, group in itertools.groupby(eqns, attention_flops):
        alike = list(group)
        yield from [alike] if flops else ([eqn] for eqn in alike)


def _kernel_seconds(eqn: JaxprEqn, precision: str) -> float:
    """Of the unit that begins with `eqn`."""
    if flops := attention_flops(eqn):
        return flops / ATTENTION_FLOPS_PER_S
    if eqn.primitive.name in MATMULS:
        return matmul_flops(eqn) / FLOPS_PER_S["fp32" if _in_fp32(eqn) else precision]
    inner = [unit[0] for jaxpr in jaxprs_in_params(eqn.params) for unit in _units(jaxpr.eqns)]
    is_a_kernel = "ragged_dot" in eqn.primitive.name or (inner and eqn.primitive.name != "jit")
    if is_a_kernel and (flops := grouped_flops(eqn)):
        return flops / EXPERT_FLOPS_PER_S
    return eqn.params.get("length", 1) * sum(_kernel_seconds(each, precision) for each in inner)


def _in_fp32(matmul: Any) -> bool:
    return matmul.invars[0].aval.dtype == np.float32


def _bytes(collective: JaxprEqn) -> int:
    return max(var.aval.size * var.aval.dtype.itemsize for var in variables([collective.invars, collective.outvars]))


def _collective_seconds(eqn: JaxprEqn) -> float:
    """0 for a loop or a call that holds collectives, since XLA runs nothing beside those."""
    if not (kind := collectives.KINDS.get(eqn.primitive.name)):
        return 0
    mesh, axes = jax.sharding.get_abstract_mesh().shape, eqn.params.get("axis_name") or eqn.params["axes"]
    devices = np.arange(math.prod(mesh.values())).reshape(*mesh.values())
    group = devices[tuple(slice(None) if axis in axes else 0 for axis in mesh)].ravel()
    if parts := eqn.params.get("axis_index_groups"):
        group = group[list(parts[0])]
    return float(rough_seconds(kind, _bytes(eqn), group.size, (group < GPUS_A_NODE).sum()))


def rough_seconds(kind: str, size: Any, ranks: Any, local: Any, arrays: Any = 1) -> Any:
    """For a whole buffer of `size` bytes, among `ranks` of which `local` share a node. Takes arrays too."""
    crosses, sent = local < ranks, size * (1 if kind == "ppermute" else 1 - 1 / ranks)
    # A ring runs through the network port of each of the group's GPUs in a node, and each hop adds to its latency.
    leaving = {"ppermute": size, "all_to_all": size * (1 - local / ranks)}.get(kind, sent / local)
    latency = LATENCY_S + crosses * HOP_S * (ranks if kind in ("all_gather", "reduce_scatter") else 10)
    moving = np.maximum(sent / NODE_BYTES_PER_S, crosses * leaving / PORT_BYTES_PER_S)
    return arrays * latency + moving * (2 if kind == "all_reduce" else 1)
