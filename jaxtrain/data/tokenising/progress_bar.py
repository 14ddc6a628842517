"""Shows tokenising on standard error: a bar on a terminal, otherwise a line now and then."""

import sys
import time
from typing import Any, Self

from jaxtrain.text import to_stderr

# Work that ends sooner shows nothing.
QUIET_SECONDS = 1.0
SECONDS_BETWEEN_LINES = 10.0


class ProgressBar:
    def __init__(self, total_bytes: int) -> None:
        self._total = max(1, total_bytes)
        self._next_time = time.monotonic() + QUIET_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, done_bytes: int, tokens: int) -> None:
        if time.monotonic() < self._next_time:
            return
        if not sys.stderr.isatty():
            to_stderr(f"tokenising: {done_bytes / self._total:.0%}, {tokens:,} tokens")
            self._next_time = time.monotonic() + SECONDS_BETWEEN_LINES
            return
        if not self._bar:
            self._start_bar(done_bytes)
        self._bar.update(self._bar.task_ids[0], completed=done_bytes, description=f"tokenising: {tokens:,} tokens")

    def _start_bar(self, done_bytes: int) -> None:
        from rich import console, progress

        columns = (*progress.Progress.get_default_columns(), progress.TransferSpeedColumn())
        self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        self._bar.add_task("tokenising", total=self._total, completed=done_bytes)
        self._bar.start()
