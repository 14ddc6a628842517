"""The keys that say what each step trains on, and what they mean in a branch that repeats its parent's."""

from typing import Any, Self

from jaxtrain.config import Config
from jaxtrain.settings.data import Phase
from jaxtrain.settings.number_ranges import Ranges, spelled
from jaxtrain.settings.section import Section

Inherited = dict[str, dict[str, Any]]
"""As JSON, for each field of `Schedule` that a branch took over: how it is `written`, and what it `means`."""


class Schedule(Section):
    global_batch: int
    weights: dict[str, float | None]
    """By source. All are None where the sources' sizes serve."""
    phases: tuple[Phase, ...]
    skip_steps: Ranges

    @classmethod
    def of(cls, config: Config, inherited: Inherited) -> Self:
        """A key that has been changed since it was inherited is the run's own."""
        written = _written(config)
        taken = {key: each["means"] for key, each in inherited.items() if each["written"] == written[key]}
        fields = written | taken
        if fields["phases"] and fields["phases"][0]["step"] == 1:
            first, *fields["phases"] = fields["phases"]
            # The parent's next phase must not displace a key that the branch sets itself.
            free = [key for key in ("global_batch", "weights") if key in taken or "phases" not in taken]
            fields |= {key: first[key] for key in free if first[key]}
        return cls(**fields)

    def after(self, done: int) -> Self:
        """What is in force when so many steps are done, and what is still to come, with steps counted from there."""
        fields = dict(self)
        for phase in (phase for phase in self.phases if phase.step <= done):
            fields["global_batch"] = phase.global_batch or fields["global_batch"]
            fields["weights"] = dict(phase.weights or fields["weights"])
        fields["phases"] = [
            phase.model_copy(update={"step": phase.step - done}) for phase in self.phases if phase.step > done
        ]
        fields["skip_steps"] = [(max(1, first - done), last - done) for first, last in self.skip_steps if last > done]
        return type(self)(**fields)

    def describe(self, config: Config, total_steps: int) -> list[str]:
        """Plain lines for each change, and for a start that is not the one in the config."""
        written, late = _written(config), " (after the run's last step)"
        start = {key: getattr(self, key) for key in ("global_batch", "weights") if getattr(self, key) != written[key]}
        lines = []
        for phase in [Phase(step=1, **start)] * bool(start) + list(self.phases):
            changes = [f"{phase.global_batch:,} rows a step"] if phase.global_batch else []
            changes += [f"{name} at weight {weight:g}" for name, weight in phase.weights or ()]
            lines.append(f"from step {phase.step:,}{late * (phase.step > total_steps)}: {', '.join(changes)}")
        for is_late in (False, True):
            if skipped := [each for each in self.skip_steps if (each[0] > total_steps) == is_late]:
                lines.append(f"steps left out{late * is_late}: {spelled(skipped)}")
        return lines


def inherit(config: Config, parent: Config, parents_inherited: Inherited, step: int) -> Inherited:
    """A key equal to the parent's goes on from the parent's step. Empty if that changes no key's meaning."""
    own, theirs = _written(config), _written(parent)
    onward = Schedule.of(parent, parents_inherited).after(step).model_dump(mode="json")
    shared = {key: {"written": own[key], "means": onward[key]} for key in own if own[key] == theirs[key]}
    return shared if any(each["written"] != each["means"] for each in shared.values()) else {}


def _written(config: Config) -> dict[str, Any]:
    data = config.data
    weights = {source.name: source.weight for source in data.train_sources}
    return Schedule(
        global_batch=config.train.global_batch, weights=weights, phases=data.phases, skip_steps=data.skip_steps
    ).model_dump(mode="json")
