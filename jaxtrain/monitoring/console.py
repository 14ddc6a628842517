"""What a run shows: its layout, a progress bar (plain lines off a terminal) and a closing summary."""

import math
import os
import signal
import time
from collections.abc import Collection
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column
from rich.text import Text

from jaxtrain.config import Config
from jaxtrain.data import Tokenizer
from jaxtrain.families.registry import blueprint_of
from jaxtrain.monitoring.logged_rows import LoggedRow
from jaxtrain.monitoring.summary import Summary
from jaxtrain.parallel.layout import Layout
from jaxtrain.settings.number_ranges import members, spelled
from jaxtrain.text import amount, counted

SECONDS_BETWEEN_LINES = 5
_TOKENS_SHOWN = 12
_AXIS_JOBS = {"pp": "layers", "dp": "batch", "ep": "experts", "cp": "sequence", "tp": "heads, MLP and vocabulary"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C ends a `| tee` first. The run must still live to save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display:
    """Everything is printed as plain text, so a path with brackets in it is never read as markup."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = _Console(quiet=quiet, markup=False, highlight=False, emoji=False, force_jupyter=False)
        self._bar: Progress | None = None
        self._total = 0
        self._printed_at = -math.inf
        self._step_time_s: float | None = None

    def say(self, message: str) -> None:
        self._print(Text(message, style="yellow" if message.startswith("warning") else ""))

    def table(self, entries: list[tuple[str, str]]) -> None:
        for label, text in entries:
            self._print(Text.assemble((f"{label:<12}", "bold cyan"), text))

    def _print(self, text: Text) -> None:
        try:
            self._console.print(text, soft_wrap=True)
        except OSError:
            self._console.quiet = True  # The terminal has closed.

    def begin(self, step: int, total: int) -> None:
        self._total = total
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            columns = MofNCompleteColumn(), BarColumn(bar_width=None), status
            self._bar = Progress(*columns, console=self._console, refresh_per_second=4, expand=True)
            self._bar.add_task("compiling", total=total, completed=step)
            self._bar.start()

    def step(self, row: LoggedRow) -> None:
        # A moving average, which follows a batch ramp and forgets the slow first steps.
        self._step_time_s = 0.9 * (self._step_time_s or row["step_time_s"]) + 0.1 * row["step_time_s"]
        parts = [
            "no loss" if row["loss"] is None else f"loss {row['loss']:.4f}",
            f"{row['tokens_per_s']:,.0f} tokens/s",
        ]
        if "reward" in row:
            parts.insert(0, f"reward {row['reward']:.4g}")
        if row["mfu"] is not None:
            parts.append(f"MFU {row['mfu']:.1%}")
        parts.append(f"{duration((self._total - row['step']) * self._step_time_s)} left")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=row["step"], description="  ".join(parts))
        elif row["step"] == self._total or time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self.say("  ".join([f"step {row['step']}/{self._total}", *parts]))

    def end(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def layout_entries(
    config: Config, device: Any, processes: int, attention_kernel: str, own: Collection[str] = ()
) -> list[tuple[str, str]]:
    """`own` holds "optimizer", "loss" and "objective", if the user gave them."""
    model, mesh, train, parallel = config.model, config.mesh, config.train, config.parallel
    parameters = blueprint_of(model).parameter_count
    experts = f", {model.top_k} of {model.experts} experts" if model.experts else ""
    depth = counted(model.layers, "layer")
    shape = f"{depth}, hidden {model.hidden}, {model.heads} heads{experts}, vocabulary {model.vocab:,}"
    where = f"{mesh.devices} × {device.device_kind}" + (f" in {processes} processes" if processes > 1 else "")
    notes = {"pp": f" ({parallel.schedule})", "cp": f" ({parallel.context})"}
    splits = [
        f"{axis}={mesh.sizes[axis]} splits the {job}{notes.get(axis, '')}"
        for axis, job in _AXIS_JOBS.items()
        if mesh.sizes[axis] > 1
    ]
    shards = Layout(config).splits.values()
    held = sum(math.prod(split.shard_shape) for split in shards)
    trained = sum(math.prod(split.shard_shape) for split in shards if split.weight.trains)
    is_partly_frozen = config.lora.rank or train.freeze or model.mtp_layers > model.predictors
    keeps = (
        f"keeps {amount(held)} and updates {amount(trained)}"
        if is_partly_frozen
        else f"keeps and updates {amount(held)}"
    )
    group = f" in groups of {parallel.zero_group}" if parallel.zero_group else ""
    optimizer = "your optimizer" if "optimizer" in own else config.optimizer.name
    spare = config.padded_rows(train.global_batch) - train.global_batch
    padding = f" + {spare} of padding" if spare else ""
    loss = "your loss; " * ("loss" in own) + f"your objective {train.objective}; " * ("objective" in own)
    return [
        ("Model", f"{model.source_name}: {amount(parameters)} parameters; {shape}"),
        *([("Balancing", _balancing(config))] if model.experts else []),
        *([("Predictors", _predictors(config))] if model.mtp_layers else []),
        ("Mesh", f"{mesh} on {where}"),
        *(("", split) for split in splits),
        ("Weights", f"ZeRO-{parallel.zero}{group}; each device {keeps} parameters"),
        (
            "Batch",
            f"{train.global_batch} sequences of {config.data.seq_len:,} tokens{padding} = {mesh.batch_ranks} (ranks) × "
            f"{config.micro_batches} (passes) × {config.micro_batch} (micro-batch)",
        ),
        (
            "Step",
            f"{train.precision}, {attention_kernel} attention, recompute {train.recomputation}; "
            f"{loss}{optimizer} at {config.optimizer.lr:g}, {config.optimizer.schedule}",
        ),
    ]


def token_entries(config: Config, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    if not (tokens := config.tuning.tokens):
        return []
    ids = members(tokens)
    texts = " ".join(repr(tokenizer.decode([token], special_tokens=True)) for token in ids[:_TOKENS_SHOWN])
    more = f" and {len(ids) - _TOKENS_SHOWN:,} more" * (len(ids) > _TOKENS_SHOWN)
    return [("Token rows", f"lora.tokens={spelled(tokens)} train too: {texts}{more}")]


def _balancing(config: Config) -> str:
    keys = {key: getattr(config.model, key) for key in ("balance_loss", "router_z_loss", "balance_bias_rate")}
    weights = " ".join(f"model.{key}={value:g}" for key, value in keys.items() if value or key == "balance_loss")
    return weights + " model.balance_over=batch" * config.model.counts_load_first


def _predictors(config: Config) -> str:
    count, weight = counted(config.model.mtp_layers, "layer"), config.model.mtp_weight
    return f"{count} of multi-token prediction at model.mtp_weight={weight:g}" + ", so only stored" * (not weight)


def summary_entries(summary: Summary) -> list[tuple[str, str]]:
    where = f"step {summary.step} of {summary.total_steps}"
    if summary.status == "stopped":
        cause = signal.Signals(summary.signal).name if summary.signal else "a callback"
        entries = [("Stopped", f"by {cause} at {where}")]
    elif summary.status == "diverged":
        entries = [("Diverged", f"at {where}")]
    elif summary.steps_run:
        entries = [("Finished", f"{where} in {duration(summary.wall_time_s)}; {amount(summary.tokens)} tokens trained")]
    else:
        entries = [
            ("Finished", f"already, at {where}. To go on, raise train.steps; to start again, use another --out.")
        ]
    if summary.loss is not None:
        baseline = f" (the data's unigram entropy is {summary.unigram_entropy:.4f})" if summary.unigram_entropy else ""
        entries.append(("Loss", f"{summary.loss:.4f}{baseline}"))
    entries += [("Held out", describe_evaluation(name, result)) for name, result in summary.eval.items()]
    if summary.tokens_per_s is not None:
        usage = f", MFU {summary.mfu:.1%}, HFU {summary.hfu:.1%}" if summary.mfu is not None else ""
        waits = (
            f"first step after {summary.time_to_first_step_s:.1f} s; {summary.data_wait_fraction:.2%} waiting for data"
        )
        entries.append(("Speed", f"{summary.tokens_per_s:,.0f} tokens/s{usage}; {waits}"))
    if summary.steps_run and summary.goodput is not None:
        entries.append(("Goodput", _describe_goodput(summary.goodput, summary.time_s)))
    if summary.non_finite_steps or summary.empty_steps:
        entries.append(("Skipped", f"{summary.non_finite_steps} non-finite and {summary.empty_steps} empty steps"))
    if summary.spike_steps:
        entries.append(("Spikes", f"{summary.spike_steps} skipped"))
    saved = f" (checkpoint at step {summary.saved_step})" if summary.saved_step else ""
    again = "; the same command resumes" if summary.status == "stopped" and summary.saved_step else ""
    return [*entries, ("Run folder", f"{summary.out}{saved}{again}")]


def _describe_goodput(goodput: float, time_s: dict[str, float]) -> str:
    total = sum(time_s.values())
    rest = [
        f"{use.replace('_', ' ')} {seconds / total:.1%}"
        for use, seconds in sorted(time_s.items(), key=lambda part: -part[1])
        if use != "kept_steps" and seconds >= total / 1000
    ]
    return f"{goodput:.1%} of {duration(total)} in steps that were kept; {', '.join(rest)}".rstrip("; ")


def describe_evaluation(name: str, result: dict[str, float]) -> str:
    if "perplexity" not in result:
        return f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in result.items())
    return f"{name}: loss {result['loss']:.4f}, perplexity {result['perplexity']:,.2f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
