"""Given a profile that misleads the planner, does `--mesh auto` still end on the fastest layout?

python -m benchmarks.layout_trials [--layouts N] [--rounds N]

The profile's GPUs have next to no bandwidth between them, while the run's simulated devices share their memory.
Each layout that it tried is then timed apart, in runs of its own.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxtrain.text import table

DEVICES = 2
RUN = (
    "model.layers=4 model.hidden=256 model.mlp=768 data.seq_len=128 data.train=synthetic train.global_batch=16 "
    "checkpoint.every=0"
)
MISLEADING = "base: h100\nnetwork: {node_gbps: 0.001}\n"
# Two runs of one layout differ by about this much.
LEAST_SHARE_OF_THE_FASTEST = 0.95


def trained(arguments: list[str], steps: int, out: Path) -> float:
    """The median seconds of its last steps."""
    command = [sys.executable, "-m", "jaxtrain", "train", *arguments, f"train.steps={steps}", "--out", str(out)]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(DEVICES)}
    subprocess.run([*command, "--platform", "cpu"], env=env, check=True, stdout=subprocess.DEVNULL)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(row["step_time_s"] for row in rows[-8:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "misleading.yaml").write_text(MISLEADING)
        auto = f"{RUN} --mesh auto cluster.profile={folder}/misleading.yaml cluster.try_layouts={args.layouts}"
        trained(auto.split(), 4 * args.layouts + 8, folder / "auto")
        summary = json.loads((folder / "auto/summary.json").read_text())
        tried = [each for each in summary["layouts_tried"] if "step_time_s" in each]
        rounds = [
            [trained(shlex.split(each["command"])[2:], 10, folder / f"{turn}-{n}") for n, each in enumerate(tried)]
            for turn in range(args.rounds)
        ]
    apart = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    kept = min(range(len(tried)), key=lambda index: tried[index]["step_time_s"])
    rows = [
        (
            " ".join(word for word in each["command"].partition("--mesh ")[2].split() if word not in auto)[:90],
            *(f"{seconds:.3g}" for seconds in (each["planned_step_time_s"], each["step_time_s"], alone)),
        )
        for each, alone in zip(tried, apart, strict=True)
    ]
    print(table(("layout", "planned s", "in its trial", "timed apart"), rows, "<>>>"))
    share = min(apart) / apart[kept]
    print(
        f"The run kept #{kept + 1}: {apart[0] / apart[kept]:.2f} times the planner's first, {share:.2f} of the fastest."
    )
    return int(share < LEAST_SHARE_OF_THE_FASTEST)


if __name__ == "__main__":
    sys.exit(main())
