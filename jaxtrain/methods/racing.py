"""Sets up the race of methods for a config on its devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.config import Config, MeshShape
from jaxtrain.job import coordination, xla
from jaxtrain.job.backend import node_of
from jaxtrain.job.team import ALONE, Team
from jaxtrain.methods import experts, rule
from jaxtrain.methods.lineup import Contest, Lineup
from jaxtrain.methods.race import Race
from jaxtrain.methods.trial import Trial
from jaxtrain.objectives.registry import rows_hold_many_documents


def gpus_of(config: Config, devices: Sequence[Any]) -> rule.Gpus | None:
    """None for other kinds of device. GPUs that are only described, for compiling, have a process for each node."""
    if devices[0].platform not in ("gpu", "cuda"):
        return None
    are_present = devices[0] in jax.devices()
    nodes = [node_of(device) if are_present else device.process_index for device in devices]
    return rule.Gpus(float(devices[0].compute_capability), node_ranks(config.mesh, nodes))


def node_ranks(mesh: MeshShape, nodes: Sequence[int]) -> int:
    """The longest runs of `ep` ranks that each stay inside a node. `nodes` holds the node of each device."""
    by_group = np.reshape(nodes, (-1, mesh.ep, mesh.cp * mesh.tp))
    return math.gcd(mesh.ep, *(1 + np.flatnonzero(np.diff(by_group, axis=1).any((0, 2)))).tolist())


def contests_on(config: Config, devices: Sequence[Any], tokens: int = 0) -> list[Contest]:
    if (gpus := gpus_of(config, devices)) or config.parallel.exchange != "two_level" or config.mesh.ep == 1:
        return rule.contests_of(config, gpus, tokens)
    # It needs no GPU. On CPUs each process stands for a node.
    contest = experts.exchange_contest(config, node_ranks(config.mesh, list(map(node_of, devices))))
    return [*rule.contests_of(config, None), rule.narrowed(contest, config.parallel.exchange)]


def memory_of(devices: Sequence[Any], team: Team) -> float:
    """The bytes that XLA's pool has on the smallest device; infinite where it has no pool, as on a CPU."""
    own = [(it.memory_stats() or {}).get("bytes_limit") for it in devices if it.process_index == jax.process_index()]
    return min((limit for theirs in team.gather(own) for limit in theirs if limit), default=math.inf)


def race_of(
    config: Config, devices: Sequence[Any], segments: Callable[[], np.ndarray], team: Team, tokens: int = 0
) -> Race:
    """Not yet run. See `Trial` for `segments`. `tokens` are those of the whole run."""
    contests = contests_on(config, devices, tokens)
    options = xla.compiler_options(devices[0].platform, config.train.precision)
    return Race(contests, Trial(config, devices, segments), options, memory_of(devices, team), team.gather)


def checked_lineup(config: Config, devices: Sequence[Any]) -> tuple[Lineup, list[str]]:
    """The usual methods that pass their check, untimed, and notices for the user."""
    if not contests_on(config, devices):
        return Lineup(), []
    is_shared = any(device.process_index != jax.process_index() for device in devices)
    three_documents = 1 + 3 * np.arange(config.data.seq_len)[None] // config.data.seq_len
    segments = three_documents if rows_hold_many_documents(config) else np.ones_like(three_documents)
    race = race_of(config, devices, lambda: segments, coordination.all_processes() if is_shared else ALONE)
    race.run(timed=False, kept={})
    return race.lineup, race.notices
