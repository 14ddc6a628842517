"""What the training loop costs: the time to the first step, and its speed beside bare steps on one fixed batch.

usage: python benchmarks/train_loop.py [--mesh dp=8,tp=8] [section.key=value ...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxtrain.cli import config_from, run_parser
from jaxtrain.job.cpu_memory import owning_the_process


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def seconds_to_first_step(arguments, folder):
    """From before Python starts until the step's line is printed."""
    command = [
        sys.executable,
        "-m",
        "jaxtrain.train",
        *arguments,
        "train.steps=2",
        "--out",
        tempfile.mkdtemp(dir=folder),
    ]
    env = os.environ | {"JAXTRAIN_CACHE": str(folder / "cache"), "JAX_COMPILATION_CACHE_DIR": str(folder / "xla")}
    began = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as run:
        times = [time.perf_counter() - began for line in run.stdout if line.startswith("step 1/")]
    if run.returncode:
        sys.exit(run.returncode)
    return times[0]


def compare_with_bare_steps(config, platform, folder, steps, rounds):
    import jax

    from jaxtrain.data import open_training_data
    from jaxtrain.engine import devices
    from jaxtrain.engine.loop import train
    from jaxtrain.job import backend
    from jaxtrain.step.program import StepProgram

    config = config.replace(train={"steps": steps}, checkpoint={"every": 0})
    config = devices.start(config, platform, notify=lambda message: None)
    program, data = StepProgram(config, backend.ordered(config)), open_training_data(config)
    planned = data.plan(1, data.start())
    batch = program.place_batch(planned.read, planned.rows)
    state, metrics = jax.block_until_ready(program.step(program.init_state(), batch, 1e-4))
    ratios, waits = [], []
    for index in range(rounds):
        began = time.perf_counter()
        for _ in range(steps):
            state, metrics = program.step(state, batch, 1e-4)
        bare = steps * int(metrics["tokens"]) / (time.perf_counter() - began)
        summary = train(config, folder / f"loop-{index}", platform, quiet=True)
        ratios.append(summary.tokens_per_s / bare)
        waits.append(summary.data_wait_fraction)
    print(f"loop's tokens/s over bare steps'  {spread(ratios, '.3f')}")
    print(f"time waiting for data             {spread(waits, '.2%')}; target under 1%")


@owning_the_process()  # As in a command.
def main():
    parser = run_parser("benchmark", __doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    flags = [f"--{name}={value}" for name in ("mesh", "platform") if (value := getattr(args, name))]
    with tempfile.TemporaryDirectory() as name:
        cold, *warm = (seconds_to_first_step([*args.run, *flags], Path(name)) for _ in range(1 + args.rounds))
        print(f"seconds to the first step, cold   {cold:.1f}")
        print(f"seconds to the first step, warm   {spread(warm, '.2f')}; target under 5", flush=True)
        compare_with_bare_steps(config_from(args), args.platform, Path(name), args.steps, args.rounds)


if __name__ == "__main__":
    main()
