"""Builds small scheduled programs, and prices them at round rates."""

from unittest import mock

import numpy as np

from jaxtrain.analysis.estimate.playback import Playback
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.gpu_schedule import GpuProgram
from jaxtrain.analysis.hlo import ENTRY
from jaxtrain.planner import load_cluster
from jaxtrain.planner.hardware import collectives
from jaxtrain.planner.hardware.kernel_rates import H100_NODE_GBPS, KernelRates

MI = 2**20
# One second each: a matmul of 1024³, 1 MiB through the memory or NVLink, and half of that across nodes or to the host.
MATMUL_TFLOPS = 2 * 1024**3 / 1e12
RATES = {
    "matmul_tflops": MATMUL_TFLOPS,
    "grouped_matmul_tflops": MATMUL_TFLOPS,
    "multiprocessors": 32,
    "memory_gbps": 1e6,
    "host_gbps": MI / 2e9,
    "overlap_slowdown": 0,
} | {name: 0 for name in KernelRates.model_fields if name.endswith("_us")}
# A link that is as fast for every size and group.
FLAT_TABLE = {kind: np.full_like(table, H100_NODE_GBPS * 1e9) for kind, table in collectives._WIRE_BYTES_PER_S.items()}
SLOW_MEMORY = {"memory_gbps": MI / 1e9}
PARAMETERS = {"square": "bf16[1024,1024]", "mib": "bf16[1024,512]", "index": "s32[]"}
SUMS_ROWS = 'backend_config={"beta":0,"lhs_contracting_dimensions":["1"],"lhs_batch_dimensions":[]}'


def computation(name, *lines, **parameters):
    """Instruction names are unique in a program, so a parameter is used as `%NAME.PARAMETER`."""
    declared = [f"%{name}.{key} = {shape} parameter(0)" for key, shape in (PARAMETERS | parameters).items()]
    body = [*declared, *lines[:-1], f"ROOT {lines[-1]}"]
    return f"{'ENTRY ' * (name == 'main')}%{name} () -> () {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def matmul(name, left="%main.square", right="%main.square", out="bf16[1024,1024]", more=""):
    target = 'custom_call_target="__cublas$lt$matmul"'
    return f"%{name} = ({out}, s8[64]) custom-call({left}, {right}), {target}, {more}{SUMS_ROWS}"


def play(*computations, mesh=None, routing=None, stages=None, **rates):
    cluster = load_cluster("h100").replace(
        gpus_per_node=2, network={"node_gbps": MI / 1e9, "cross_gbps": MI / 2e9}, kernels=RATES | rates
    )
    schedule = GpuProgram("\n".join(computations), mesh or {"dp": 2, "tp": 2})
    with mock.patch.multiple(collectives, _WIRE_BYTES_PER_S=FLAT_TABLE, RING_START_US=0):
        return Playback(schedule, cluster, routing or Routing(), stages).play(ENTRY)


def parts(tally):
    return {name: round(float(seconds), 6) for name, seconds in tally.parts.items() if abs(seconds) > 1e-6}
