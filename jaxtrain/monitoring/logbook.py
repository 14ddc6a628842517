"""Everything that a run writes down or shows about its steps. Only rank 0 writes; the rest only count."""

import collections
from pathlib import Path
from typing import Any, Self

from jaxtrain.config import Config
from jaxtrain.monitoring import metrics
from jaxtrain.monitoring.console import Display, describe_evaluation
from jaxtrain.monitoring.dashboards import TensorBoard, WeightsAndBiases
from jaxtrain.monitoring.logged_rows import HELD_OUT_FIGURES, LoggedRow
from jaxtrain.monitoring.metrics import MetricsFile, Work
from jaxtrain.monitoring.timeline import Timeline

Evaluation = dict[str, dict[str, float]]


class Logbook:
    def __init__(
        self,
        config: Config,
        devices: list[Any],
        display: Display,
        folder: Path | None,
        timeline: Timeline,
        tokens: int | None = None,
    ) -> None:
        """With no `folder`, nothing is written. `tokens` are those trained on before this start."""
        self.timeline, step = timeline, timeline.current.from_step
        self.writes = folder is not None
        self.work = Work()
        self.skipped = collections.Counter[str]()
        self.evaluation: Evaluation = {}
        self._initial: LoggedRow = {}
        self.peak_flops = metrics.job_peak_flops(config, devices[0])
        self._config, self._display, self._since_last_row = config, display, Work()
        self._own_devices = [device for device in devices if device.process_index == 0] if folder else []
        self._file = MetricsFile(folder / "metrics.jsonl", step, tokens) if folder else None
        self.latest: LoggedRow = (self._file and self._file.last) or {}
        self._dashboards: list[TensorBoard | WeightsAndBiases] = []
        if folder:
            self._dashboards.append(TensorBoard(folder, step))
        if folder and config.train.wandb_project:
            self._dashboards.append(WeightsAndBiases(folder, config))
        if self._file and self._file.damage:
            display.say(f"warning: {self._file.damage}")
        if self._file and self._file.dropped:
            display.say(f"Steps after {step} were logged but not saved, so they are trained and logged again.")

    def use(self, config: Config) -> None:
        """The run goes on in another layout, which may recompute more or less."""
        self._config = config

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._display.end()
        if self._file:
            self._file.close()
        for dashboard in self._dashboards:
            dashboard.close(failed=failure is not None)

    def add_step(self, step: int, lr: float, tokens: int, figures: dict[str, Any], seconds: float, wait: float) -> None:
        """Makes the step's row `latest`. Its speeds are means over the steps since the last row written."""
        for work in (self.work, self._since_last_row):
            work.add(self._config, figures, seconds, wait)
        self.timeline.add_step(step, seconds)
        self.latest = {
            "step": step,
            "loss": float(figures["loss"]) if figures["labels"] else None,
            "grad_norm": float(figures["grad_norm"]),
            "lr": lr,
            "tokens": tokens,
            **self._since_last_row.speed(self.peak_flops),
            "peak_memory_gib": None,
        }
        # What a layer reports must not displace the run's own figures.
        optional = metrics.optional_figures(self._config, figures).items()
        self.latest |= {f"layers_{name}" if name in self.latest else name: value for name, value in optional}
        if reason := self.latest.get("skipped"):
            self.skipped[reason] += 1
            scale = f" (loss scale {self.latest['loss_scale']:g})" if "loss_scale" in self.latest else ""
            self._display.say(f"warning: step {step} changed nothing: {reason}{scale}.")
        self._display.step(self.latest)

    def add_evaluation(self, step: int, results: Evaluation) -> None:
        self.evaluation = results
        for name, result in results.items():
            self.latest |= {f"eval/{name}/{key}": value for key, value in result.items() if key != "tokens"}
            self._display.say(f"step {step}  held out  {describe_evaluation(name, result)}")

    def add_initial_evaluation(self, results: Evaluation) -> None:
        """It goes into the first row, so that every row stays one of a trained step."""
        for name, result in results.items():
            self._initial |= {f"initial/{name}/{key}": result[key] for key in HELD_OUT_FIGURES if key in result}
            self._display.say(f"step 0  held out  {describe_evaluation(name, result)}")

    def lacks_evaluation(self, step: int) -> bool:
        return self.latest.get("step") == step and not any(key.startswith("eval/") for key in self.latest)

    def write_latest(self) -> None:
        self._since_last_row, self.latest, self._initial = Work(), self.latest | self._initial, {}
        if self._file:
            self.latest["peak_memory_gib"] = metrics.peak_memory_gib(self._own_devices)
            self._file.write(self.latest)
        for dashboard in self._dashboards:
            dashboard.write(self.latest)

    def add_to_latest(self, figures: LoggedRow) -> None:
        """After it has been written."""
        if figures:
            self.latest |= figures
            self.write_latest()

    def sync(self) -> None:
        self.timeline.write()
        if self._file:
            self._file.sync()
