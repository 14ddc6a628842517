"""Fitting a run to the devices that are there, and to the fewest that its launcher may restart it on."""

import functools
import os
from typing import TYPE_CHECKING, Any

from jaxtrain.config import Config, resolve
from jaxtrain.errors import InputError
from jaxtrain.families.registry import find_family
from jaxtrain.job.launchers import Process
from jaxtrain.text import Notify

if TYPE_CHECKING:
    from jaxtrain.planner import Cluster, Plan

CANDIDATES = 8
# The launch scripts set this.
FEWEST_PROCESSES = "JAXTRAIN_FEWEST_PROCESSES"


def fitted(config: Config, devices: int, device: Any, notify: Notify = lambda message: None) -> Config:
    """The resolved config for that many devices like `device`."""
    if not config.mesh.auto:
        return resolve(config, devices)
    plan = plan_for(config, devices, device.platform, device.device_kind)
    best = plan.best.config
    notify(f"The planner chose --mesh {best.mesh} {_choices(config, best)} for {devices} × {plan.cluster.name}.")
    return best


def plan_for(config: Config, devices: int, platform: str, device_kind: str) -> "Plan":
    """The layouts that `--mesh auto` chooses among. A start asks several times, and a search takes seconds."""
    from jaxtrain.planner.candidates import held_fixed

    family = find_family(config.model.family)
    return _plan(config, devices, platform, device_kind, config.unset, repr(held_fixed(config)), family)


@functools.lru_cache(maxsize=4)
def _plan(config: Config, devices: int, platform: str, device_kind: str, *what_equality_ignores: Any) -> "Plan":
    from jaxtrain import planner

    hardware, top = hardware_of(config, platform, device_kind), max(CANDIDATES, config.cluster.try_layouts or 0)
    # A layout's config names its mesh, where this key would be refused.
    return planner.plan(config.replace(cluster={"try_layouts": None}), devices, hardware, top)


def hardware_of(config: Config, platform: str, device_kind: str) -> "Cluster":
    from jaxtrain import planner

    name = config.cluster.profile or ("h100" if platform == "cpu" else None)
    if hardware := planner.load_cluster(name) if name else planner.cluster_for_device(device_kind):
        return hardware
    raise InputError(
        f"the planner has no profile of the {device_kind}. Run `jaxtrain doctor --out cluster.yaml` "
        "and set cluster.profile=cluster.yaml" + ", or name the mesh." * config.mesh.auto
    )


def why_one_layout(config: Config) -> str | None:
    """The setting under which a timing must not choose the layout, since the layout shows in the result."""
    if config.train.deterministic:
        return "train.deterministic repeats a run only on one layout"
    return "with train.precision=fp8 the scales follow the shards" if config.train.precision == "fp8" else None


def check_can_try_layouts(config: Config) -> None:
    if (count := config.cluster.try_layouts) and not config.mesh.auto:
        raise InputError("cluster.try_layouts has no effect without --mesh auto. cluster.try_layouts=null would work.")
    if count and count > 1 and (cause := why_one_layout(config)):
        raise InputError(
            f"cluster.try_layouts={count} would change the result: {cause}. cluster.try_layouts=1 would work."
        )


def _choices(given: Config, best: Config) -> str:
    """Every key that the planner changed, and those that it weighed even if it left them at their default."""
    weighed = {"zero", "micro_batch", "recompute"}
    weighed |= {key for key, ranks in (("schedule", best.mesh.pp), ("context", best.mesh.cp)) if ranks > 1}
    return " ".join(
        f"{section}.{key}={str(value).lower()}"
        for section in ("parallel", "train")
        for key, value in getattr(best, section)
        if key in weighed or value != getattr(getattr(given, section), key)
    )


def shrinking_warning(config: Config, devices: int, device: Any, process: Process) -> str | None:
    """Says at the start if the run could not go on after losing nodes."""
    fewest, processes = os.environ.get(FEWEST_PROCESSES, ""), process.count
    counts = range(max(int(fewest), 1), processes, process.local_count) if fewest.isdecimal() else range(0)
    # A search takes seconds, so the planner is asked only about the tightest fit.
    for count in counts[:1] if config.mesh.auto else counts:
        try:
            fitted(config, devices // processes * count, device)
        except InputError as error:
            advice = "" if config.mesh.auto else " --mesh auto adapts to the devices that are left."
            return f"warning: this run could not go on with {count} of its {processes} processes: {error}{advice}"
    return None
