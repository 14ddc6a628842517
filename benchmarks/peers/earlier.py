"""Races this checkout's step against that of an earlier commit, in turns, on the same weights and batches.

python -m benchmarks.peers.earlier 8e4715e
"""

import argparse
import dataclasses
import subprocess
import tempfile
from pathlib import Path

from benchmarks.peers import contenders, harness

ROOT = Path(__file__).parents[2]
COMMON = ["model.preset=small", "train.precision=fp32", "train.global_batch=8", "data.seq_len=256"]
# The mesh, the number of processes, and settings.
CASES = {
    "one device": ("dp=1", 1, []),
    "one long row": ("dp=1", 1, ["train.global_batch=1", "data.seq_len=2048", "train.recompute=selective"]),
    "two processes": ("dp=2", 2, ["parallel.zero=0", "train.recompute=selective"]),
    "ZeRO-3": ("dp=4", 1, ["parallel.zero=3"]),
    "tensors and a pipeline": ("tp=2,pp=2", 1, ["train.micro_batch=2"]),
    "experts": ("dp=2,ep=2", 1, ["model.layers=2", "model.experts=4", "model.top_k=2"]),
}


def extract(commit: str, folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def at_commit(ours: harness.Contender, commit: str, tree: str) -> harness.Contender:
    """`tree` is where that commit has been extracted."""
    return dataclasses.replace(
        ours, name=commit, environment={"PYTHONPATH": tree}, folder=Path(tree, "benchmarks/peers")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as tree:
        extract(args.commit, Path(tree))
        for name in args.cases:
            mesh, processes, own = CASES[name]
            settings = COMMON + own
            today = contenders.ours(settings, mesh, processes=processes)
            today.environment["PYTHONPATH"] = str(ROOT)
            earlier = at_commit(today, args.commit, tree)
            results = harness.race(harness.configured(settings, mesh), [today, earlier], args.rounds)
            print(f"{name}, {mesh}", *harness.table(results, "fp32"), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
