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
GPUS_A_NODE, NODE_BYTES_PER_S, PORT_BYTES_PER_S, LATENCY_S = 8, 300e9, 45e9, 20e-6
# A collective below this size is not worth holding a kernel back for.
LEAST_HIDDEN_BYTES = 2**20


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
        if communicates or seconds:
            bodies.append(body)
            duration = round(1e9 * seconds)
            hideable = duration if communicates and seconds and _bytes(body[0]) >= LEAST_HIDDEN_BYTES else 0
            tasks.append(Task(communicates, duration, needed, hideable))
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
    if kind == "ppermute":
        return LATENCY_S + _bytes(eqn) / (NODE_BYTES_PER_S if group.max() < GPUS_A_NODE else PORT_BYTES_PER_S)
    if parts := eqn.params.get("axis_index_groups"):
        group = group[list(parts[0])]
    local = int((group < GPUS_A_NODE).sum())
    seconds = _bytes(eqn) * (1 - 1 / group.size) / NODE_BYTES_PER_S
    if local < group.size:
        # A ring runs through the network port of each of the group's GPUs in a node.
        share = 1 - local / group.size if kind == "all_to_all" else (1 - 1 / group.size) / local
        seconds = max(seconds, _bytes(eqn) * share / PORT_BYTES_PER_S)
    return LATENCY_S + seconds * (2 if kind == "all_reduce" else 1)
