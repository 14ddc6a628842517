"""The `cluster` section."""

from typing import Annotated

from pydantic import Field

from jaxtrain.settings.section import Count, Positive, Section, Size


class ClusterConfig(Section):
    """The hardware, and how processes find and watch each other. No key here changes the result."""

    startup_timeout_s: Annotated[Positive, Field(le=1e6)] = 300
    """How long to wait for every process to join."""
    heartbeat_timeout_s: Annotated[Size, Field(le=1_000_000)] = 100
    """A process that is silent for this long counts as dead or frozen, and the others exit."""
    stall_timeout_s: Annotated[Count, Field(le=1_000_000)] = 3600
    """With several processes or GPUs: exit with stack traces when one step, compilation, evaluation or save takes
    longer. 0 waits for ever."""
    profile: str | None = None
    """The cluster that `--mesh auto` plans for and `explain --target` estimates on: a built-in name or a file from
    `doctor`. By default, the GPU's own."""
    try_layouts: Annotated[Size, Field(le=32)] | None = None
    """How many of the planner's best layouts `--mesh auto` trains a few steps on, to go on with the fastest. 1 takes
    the first. By default, as many as cost under 1% of the run."""
