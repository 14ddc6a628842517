"""Refuses the layouts under which a model's own code would compute something else, and says what would work."""

import math
from collections.abc import Callable

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.parallel.one_rule.mixing_faults import Fault
from jaxtrain.settings.mesh import MeshShape
from jaxtrain.settings.run import Config

# By the setting that each breaks, such as ("cp", 2).
Faults = dict[tuple[str, int], Fault]


class BrokenRule(InputError):
    def __init__(self, message: str, faults: Faults | None = None) -> None:
        super().__init__(message)
        self.faults = faults or {}


def check_any_layout(config: Config) -> None:
    """Raises if no layout would do, as when the model's code has an error."""
    if fault := _find(config, mixing.in_any_layout):
        raise InputError(f"what this model computes would depend on its layout.\n{fault.explained()}")


def faults_of(config: Config) -> Faults:
    mesh = config.mesh
    rows = max(map(config.micro_batch_for, config.data.batch_sizes(config.train.global_batch)))
    found = {
        ("tp", mesh.tp): mesh.tp > 1 and _find(config, mixing.under_tp, mesh.tp, mesh.cp),
        ("cp", mesh.cp): mesh.cp > 1 and _find(config, mixing.under_cp, mesh.cp, mesh.tp),
        ("ep", mesh.ep): mesh.ep > 1 and _find(config, mixing.under_ep),
        ("train.micro_batch", rows): rows > 1 and fault_across_rows(config),
    }
    return {setting: fault for setting, fault in found.items() if fault}


def fault_across_rows(config: Config) -> Fault | None:
    """If there is one, a micro-batch must be a single row."""
    return _find(config, mixing.across_rows)


def check_one_rule(config: Config, divides: Callable[[Config], bool]) -> None:
    """`divides` tells whether a layout passes the other checks."""
    check_any_layout(config)
    if not (faults := faults_of(config)):
        return
    explanations = dict.fromkeys(fault.explained() for fault in faults.values())
    working = _nearest_working(config, divides)
    changes = [f"--mesh {working.mesh}"] * (working.mesh != config.mesh)
    changes += ["train.micro_batch=1"] * (working.train.micro_batch != config.train.micro_batch)
    settings = " and ".join(f"{key}={size}" for key, size in faults)
    lines = [f"{settings} would change what this model computes.", *explanations]
    raise BrokenRule("\n".join([*lines, f"With the model as it is, {' '.join(changes)} would work."]), faults)


def _find(config: Config, find: Callable[..., Fault | None], *split: int) -> Fault | None:
    return mixing.first_fault(blueprint_of(config.model, config.tuning), config.data.seq_len, find, *split)


def _nearest_working(config: Config, divides: Callable[[Config], bool]) -> Config:
    """The axes at fault give their devices to `dp`, as far as the batch allows."""
    if fault_across_rows(config):
        config = config.replace(train={"micro_batch": 1})
    sizes = dict(config.mesh.sizes)
    while faults := faults_of(config.replace(mesh=MeshShape.parse(sizes))):
        sizes |= {axis: 1 for axis, _ in faults}
    spare = config.mesh.devices // math.prod(sizes.values())
    meshes = (MeshShape.parse(sizes | {"dp": sizes["dp"] * more}) for more in range(spare, 0, -1) if spare % more == 0)
    return next(filter(divides, (config.replace(mesh=mesh) for mesh in meshes)))
