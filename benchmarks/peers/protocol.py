"""A worker's side of the harness. It imports only NumPy, since each worker may have an environment of its own.

A worker trains from the weights and batches in its job's folder. Each line of its input asks for some steps or for
its matmul peak, and it answers each with one line of JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

# Libraries print too, so the answers get the real standard output to themselves.
_answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


class Job:
    def __init__(self):
        self.folder = Path(sys.argv[1])
        self.options = json.loads(sys.argv[2])
        self.rank, self.processes = self.options["rank"], self.options["processes"]
        described = json.loads((self.folder / "job.json").read_text())
        self.config, self.platform = described["config"], described["platform"]
        self._tokens = np.load(self.folder / "tokens.npy")

    def weight(self, name):
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def batch(self, step):
        """Rows of one document each, with a label at every position."""
        tokens = self._tokens[step % len(self._tokens)]
        inputs, targets = np.ascontiguousarray(tokens[:, :-1]), np.ascontiguousarray(tokens[:, 1:])
        positions = np.zeros_like(inputs) + np.arange(inputs.shape[1], dtype=np.int32)
        return {"inputs": inputs, "targets": targets, "positions": positions, "segments": np.ones_like(inputs)}


def serve(job, step, wait, facts, matmul=None):
    """`step(batch)` returns its loss, `wait()` until the device is idle, and `matmul(n)` a function that runs one."""
    _answer(facts)
    done = 0
    for line in sys.stdin:
        if line.strip() == "peak":
            _answer({"flops": max(_matmul_rate(matmul(n), n) for n in job.options["matmul_sizes"])})
            continue
        batches = [job.batch(done + index) for index in range(int(line))]
        start, start_cpu = time.perf_counter(), time.process_time()
        losses = [step(batch) for batch in batches]
        wait()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
        done += len(batches)
        _answer({"seconds": seconds, "cpu_seconds": cpu_seconds, "losses": [float(loss) for loss in losses]})


def compiled_bytes(compiled):
    """What one device needs to run a compiled JAX program."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def _matmul_rate(multiply, n):
    best = float("inf")
    for _ in range(6):
        start = time.perf_counter()
        multiply()
        best = min(best, time.perf_counter() - start)
    return 2 * n**3 / best


def _answer(value):
    print(json.dumps(value), file=_answers, flush=True)
