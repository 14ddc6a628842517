"""`train`: one call from a config to a finished run folder."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain import garbage
from jaxtrain.config import Config
from jaxtrain.data import check_files
from jaxtrain.engine import devices
from jaxtrain.engine.running.callbacks import Callback, checked
from jaxtrain.engine.starting import elasticity
from jaxtrain.job import backend
from jaxtrain.job.launchers import Process, find_process
from jaxtrain.monitoring import console, dashboards
from jaxtrain.monitoring.summary import Summary

if TYPE_CHECKING:
    from jaxtrain.step.losses import OwnLoss
    from jaxtrain.step.own_optimizer import MakeOptimizer


@garbage.collecting_rarely()
def train(
    config: Config,
    out: str | Path | None = None,
    platform: str | None = None,
    process: Process | None = None,
    quiet: bool = False,
    *,
    optimizer: "MakeOptimizer | None" = None,
    loss: "OwnLoss | None" = None,
    callbacks: Iterable[Callback] | None = None,
) -> Summary:
    """Trains into `out`, or resumes from it. In a job of several processes, each makes this same call.

    `optimizer` maps the learning rate to an Optax transformation, and `loss` each token's log-probability and
    log-partition to its loss. Each of `callbacks` is given every logged row, and stops the run by returning True.
    """
    began = time.perf_counter()
    callbacks = checked(callbacks)
    process = process or find_process()
    display = console.Display(quiet=quiet or process.rank > 0)
    if process.rank == 0:
        dashboards.check_wandb(config)
    elasticity.check_can_try_layouts(config)
    if process.count == 1:
        check_files(config)  # With several processes, a file may be missing on one host only: see `settle`.
    platform = backend.choose_platform(platform)
    resolved = devices.start(config.for_platform(platform), platform, display.say, process)

    # Imported here so that a bad setting is reported before JAX has loaded.
    from jaxtrain.engine.running.session import Session

    session = Session(config, resolved, out, process, display, began, optimizer=optimizer, loss=loss)
    result = session.run(callbacks)
    display.table(console.summary_entries(result))
    return result
