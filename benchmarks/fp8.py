"""Train a small model for 300 steps on the built-in text in bf16 and in FP8, and compare where the losses end.

python -m benchmarks.fp8 [section.key=value ...]
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train

# Each summed dimension but attention's output holds two tiles or more.
MODEL = "model.layers=2 model.hidden=256 model.heads=4 model.kv_heads=2 model.head_dim=32 model.mlp=384"
RUN = "train.steps=300 train.global_batch=8 data.seq_len=64 optimizer.lr=2e-3 checkpoint.every=0"
PRECISIONS = {
    "bf16": "train.precision=bf16",
    "fp8, per tensor": "train.precision=fp8",
    "fp8, delayed": "train.precision=fp8 train.fp8_scaling=delayed",
    "fp8, tiles": "train.precision=fp8 train.fp8_scaling=tile",
    "mxfp8": "train.precision=fp8 train.fp8_scaling=mx",
    "bf16, with bf16 moments": "train.precision=bf16 optimizer.moments=bf16",
}
LAST_STEPS, MOST_GAP = 20, 0.02


def losses(settings):
    with tempfile.TemporaryDirectory() as folder:
        train(load_config(*settings, mesh="dp=1"), folder, quiet=True)
        rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    changes, ends, gaps = parser.parse_args().changes, {}, []
    print(f"| precision | first loss | mean of the last {LAST_STEPS} | beside bf16 |\n|---|---|---|---|")
    for name, precision in PRECISIONS.items():
        curve = losses([*f"{MODEL} {RUN} {precision}".split(), *changes])
        ends[name] = statistics.mean(curve[-LAST_STEPS:])
        gaps.append(ends[name] / ends["bf16"] - 1)
        print(f"| {name} | {curve[0]:.4f} | {ends[name]:.4f} | {gaps[-1]:+.2%} |", flush=True)
    return int(not all(abs(gap) <= MOST_GAP for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
