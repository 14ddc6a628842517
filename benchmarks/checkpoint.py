"""How long a save holds up training, beside a synchronous save of the same state. The target is under a quarter.

    python benchmarks/checkpoint.py [--mesh dp=4] [section.key=value ...]

A save's cost can hide in the next update, which may have to allocate afresh or compete with the writer. So every
timing includes one donating update of the whole state, and the time of that update alone is subtracted.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from jaxtrain.cli import command, run_parser
from jaxtrain.config import load_config
from jaxtrain.engine import devices
from jaxtrain.job import backend

DEFAULTS = ("model.preset=small", "model.layers=24", "data.train=synthetic", "checkpoint.keep=1")


@command
def main(argv=None):
    parser = run_parser("checkpoint benchmark", __doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure (default: here)")
    args = parser.parse_intermixed_args(argv)
    config = devices.start(load_config(*DEFAULTS, *args.run, mesh=args.mesh), args.platform)

    import jax

    from jaxtrain.checkpoints.run import Bookmark, open_run
    from jaxtrain.data import open_training_data
    from jaxtrain.step.program import StepProgram

    program = StepProgram(config, backend.ordered(config))
    # Adam's moments start as zeros, which some file systems would not have to write.
    update = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state), donate_argnums=0)
    seconds = {"update alone": [], "asynchronous": [], "synchronous": []}
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        open_run(Path(folder) / "run", program, open_training_data(config)) as run,
    ):
        state, step = jax.block_until_ready(update(run.restore()[0])), 0
        for _ in range(1 + args.rounds):  # The first round compiles and imports.
            for kind, times in seconds.items():
                step, began = step + 1, time.perf_counter()
                if kind != "update alone":
                    run.save(state, Bookmark(step))
                if kind == "synchronous":
                    run.wait()
                state = jax.block_until_ready(update(state))
                times.append(time.perf_counter() - began)
                run.wait()
                if run.failure:
                    return 1

    alone = statistics.median(seconds.pop("update alone")[1:])
    blocked = {kind: [each - alone for each in times[1:]] for kind, times in seconds.items()}
    blocked["ratio"] = [quick / slow for quick, slow in zip(*blocked.values(), strict=True)]
    print(f"{sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6:,.0f} MB of state on {config.mesh}")
    for kind, values in blocked.items():
        unit = "(target: under 0.25)" if kind == "ratio" else "s blocked"
        print(f"{kind:<13} {statistics.median(values):.3f} {unit}, from {min(values):.3f} to {max(values):.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
