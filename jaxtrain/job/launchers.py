"""This process's place in its job, read from the environment alone: nothing here imports JAX or opens a socket."""

import contextlib
import dataclasses
import os
import re
import socket
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

from jaxtrain.errors import InputError

Environment = Mapping[str, str]

# Slurm numbers its batch, interactive and external steps from here up. None of them has peers.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0
_SCHEDULER_VARIABLES = {
    "SLURM_JOB_ID": "Slurm",
    "JOB_COMPLETION_INDEX": "Kubernetes",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
}


@dataclasses.dataclass(frozen=True)
class Process:
    """One of a job's processes."""

    rank: int = 0
    count: int = 1
    coordinator: str | None = None
    """HOST:PORT, where rank 0 listens."""
    local_rank: int = 0
    local_count: int = 1
    """The job's processes on this host."""
    launcher: str | None = None

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = (self.coordinator or "").rpartition(":")
        return host.strip("[]"), int(port)

    def describe(self) -> str:
        return f"{self.count} processes, found from {self.launcher}; the coordinator is {self.coordinator}."


def find_process(env: Environment = os.environ) -> Process:
    """The innermost launcher wins: torchrun and mpirun often run inside a Slurm step."""
    for read in (_explicit, _torchrun, _open_mpi, _slurm):
        if process := read(env):
            _check_ranks(process)
            return _with_coordinator(process, env) if process.count > 1 else Process()
    return Process()


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def scheduler(env: Environment) -> str | None:
    """The batch system that this process runs under, if any."""
    return next((name for variable, name in _SCHEDULER_VARIABLES.items() if env.get(variable)), None)


def visible_gpus(env: Environment = os.environ) -> int:
    listed = env.get("CUDA_VISIBLE_DEVICES")
    return len(listed.split(",")) if listed else len(list(Path("/dev").glob("nvidia[0-9]*")))


def gpu_model() -> str | None:
    """As the driver names this host's first GPU, which is also JAX's `device_kind`."""
    for file in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        if found := re.search(r"^Model:\s*(.+)", file.read_text(), re.MULTILINE):
            return found[1]
    return None


def own_gpus(process: Process, env: Environment = os.environ) -> list[int] | None:
    """Which of the GPUs that it sees this process takes; None for all of them."""
    seen = visible_gpus(env)
    bound_by_slurm = process.launcher == "Slurm" and (
        "SLURM_GPUS_PER_TASK" in env or _number(env, "SLURM_GPUS_ON_NODE", 0) > seen
    )
    if process.local_count == 1 or seen <= 1 or bound_by_slurm or env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if seen % process.local_count:
        raise InputError(
            f"{process.local_count} processes on this host cannot share its {seen} GPUs evenly. Start 1 or {seen} "
            "processes a host, or name each one's GPUs in JAX_LOCAL_DEVICE_IDS."
        )
    share = seen // process.local_count
    return list(range(process.local_rank * share, (process.local_rank + 1) * share))


def _explicit(env: Environment) -> Process | None:
    if not (env.get("JAXTRAIN_PROCESSES") or env.get("JAXTRAIN_RANK")):
        return None
    count = _number(env, "JAXTRAIN_PROCESSES")
    return Process(
        rank=_number(env, "JAXTRAIN_RANK", 0 if count == 1 else None),
        count=count,
        local_rank=_number(env, "JAXTRAIN_LOCAL_RANK", 0),
        local_count=_number(env, "JAXTRAIN_LOCAL_PROCESSES", 1),
        launcher="JAXTRAIN_PROCESSES",
    )


def _torchrun(env: Environment) -> Process | None:
    if not (env.get("WORLD_SIZE") and env.get("RANK")):
        return None
    return Process(
        rank=_number(env, "RANK"),
        count=_number(env, "WORLD_SIZE"),
        local_rank=_number(env, "LOCAL_RANK", 0),
        local_count=_number(env, "LOCAL_WORLD_SIZE", 1),
        launcher="torchrun's variables",
    )


def _open_mpi(env: Environment) -> Process | None:
    if not env.get("OMPI_COMM_WORLD_SIZE"):
        return None
    count, local_count = _number(env, "OMPI_COMM_WORLD_SIZE"), _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE", 1)
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    # Open MPI does not say where rank 0 runs, unless there is only one host.
    coordinator = f"127.0.0.1:{_port_for(job)}" if local_count == count else None
    rank, local_rank = _number(env, "OMPI_COMM_WORLD_RANK"), _number(env, "OMPI_COMM_WORLD_LOCAL_RANK", 0)
    return Process(rank, count, coordinator, local_rank, local_count, "Open MPI")


def _slurm(env: Environment) -> Process | None:
    """Only a task that `srun` started has peers. A batch script or a shell sees the job's variables too."""
    nodes = env.get("SLURM_STEP_NODELIST")
    tasks = "SLURM_STEP_NUM_TASKS" if env.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if not (nodes and env.get(tasks) and env.get("SLURM_PROCID")):
        return None
    step = _number(env, "SLURM_STEP_ID", 0) if not env.get("SLURM_STEP_ID", "").startswith("-") else None
    if step is None or step >= _FIRST_SPECIAL_SLURM_STEP or _is_slurm_shell(env):
        return None
    per_node = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    port = _port_for(f"{env.get('SLURM_JOB_ID')}.{step}")
    return Process(
        rank=_number(env, "SLURM_PROCID"),
        count=_number(env, tasks),
        coordinator=with_port(env.get("JAXTRAIN_FIRST_NODE") or _first_host(nodes), port),
        local_rank=_number(env, "SLURM_LOCALID", 0),
        local_count=per_node[min(_number(env, "SLURM_NODEID", 0), len(per_node) - 1)],
        launcher="Slurm",
    )


def _is_slurm_shell(env: Environment) -> bool:
    """`srun --pty bash` counts all its tasks but runs one shell. An `srun` typed there inherits the variable."""
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    task_input = Path(f"/proc/{env.get('SLURM_TASK_PID')}/fd/0")
    return not (task_input.is_fifo() or task_input.is_socket())


def _first_host(nodes: str) -> str:
    """`rack[2-3]-gpu[07,09],other` starts with `rack2-gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _tasks_per_node(text: str) -> list[int]:
    """`8(x2),4` is 8, 8, 4."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))] or [1]


def _port_for(job: str) -> int:
    """Above Linux's ephemeral range, so that no outgoing connection holds it by chance."""
    return 61000 + zlib.crc32(job.encode()) % 4500


def _given_coordinator(env: Environment) -> str | None:
    if address := env.get("JAXTRAIN_COORDINATOR") or env.get("JAX_COORDINATOR_ADDRESS"):
        return address
    if not (host := env.get("MASTER_ADDR")):
        return None
    # torchrun's own store already listens on MASTER_PORT.
    port = _number(env, "MASTER_PORT", 29500) + (env.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    return with_port(host, port)


def _with_coordinator(process: Process, env: Environment) -> Process:
    coordinator = _given_coordinator(env) or process.coordinator
    example = "Set JAXTRAIN_COORDINATOR (or --coordinator) to rank 0's host and a free port, such as node1:29500."
    if not coordinator:
        raise InputError(f"{process.count} processes were found from {process.launcher}, but no coordinator. {example}")
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", coordinator)
    if not match or not 0 < int(match[1]) < 2**16:
        raise InputError(f"the coordinator {coordinator!r} is not HOST:PORT. {example}")
    return dataclasses.replace(process, coordinator=coordinator)


def _check_ranks(process: Process) -> None:
    for kind, rank, count in (("", process.rank, process.count), ("local ", process.local_rank, process.local_count)):
        if rank >= count:
            raise InputError(
                f"{kind}rank {rank} (from {process.launcher}) is not one of {count} {kind}processes. "
                f"Ranks run from 0 to {max(count - 1, 0)}."
            )


def _number(env: Environment, name: str, default: int | None = None) -> int:
    text = env.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,12}", text):
        found = f"{name}={text} is not a whole number" if text else f"{name} is not set"
        raise InputError(f"{found}. The launcher must give each process its rank, from 0, and the number of processes.")
    return int(text)


def announce_save(step: int) -> None:
    """A launcher cannot see the checkpoints. It reads this line, to know that the run makes progress."""
    if os.environ.get("JAXTRAIN_ANNOUNCE_SAVES"):
        with contextlib.suppress(OSError):
            print(f"jaxtrain-saved-step {step}", file=sys.stderr, flush=True)
