"""What measuring the gradient's noise scale adds to a run, by default and every 100 steps, from the run's own timeline.

usage: python -m benchmarks.noise_scale [section.key=value ...]
"""

import sys
import tempfile

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.settings.training import NOISE_SCALE_EVERY

TARGET = 0.01


def share(settings: list[str], every: int) -> float:
    """With no held-out data, all that counts as evaluating is the measurement, with any compiling for it."""
    more = f"train.steps={NOISE_SCALE_EVERY}", f"train.noise_scale_every={every}", "checkpoint.every=0"
    with tempfile.TemporaryDirectory() as folder:
        seconds = train(load_config(*settings, *more), folder, quiet=True).time_s
    print(f"Every {every} steps: {seconds['evaluating']:.2f} s beside {seconds['kept_steps']:.1f} s of steps.")
    return seconds["evaluating"] / seconds["kept_steps"]


if __name__ == "__main__":
    usual, often = (share(sys.argv[1:], every) for every in (NOISE_SCALE_EVERY, 100))
    print(f"By default it adds {usual:.2%}, where the target is under {TARGET:.0%}. Every 100 steps, {often:.2%}.")
    sys.exit(usual >= TARGET)
