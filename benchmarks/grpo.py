"""A GRPO step beside TRL's on the CPU, in fp32, from the same model and prompts. Runs take turns.

A run's first step warms it, and is not counted. Neither trainer recomputes, which TRL would by default.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sampling import MODEL, ratio
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.job.cpu_memory import owning_the_process
from jaxtrain.objectives import reward
from jaxtrain.text import table

ROWS = [{"prompt": f"Here is a long story about {n} sheep and a fox. Once upon a time"} for n in range(10, 74)]


@reward
def length(row: Any, reply: str) -> float:
    return len(reply)


def ours(args: argparse.Namespace, folder: Path) -> tuple[list[float], float]:
    """When each step ended, and the mean length of a reply."""
    (data := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, ROWS)), encoding="utf-8")
    settings = {
        "model": {"init_from": args.model},
        "data": {"train": str(data)},
        "train": {"objective": "grpo", "steps": 1 + args.steps, "global_batch": args.replies, "precision": "fp32"},
        "grpo": {"reward": "length", "group": args.group, "max_tokens": args.tokens},
    }
    seen: list[tuple[float, float]] = []
    config = load_config(settings, "optimizer.lr=1e-6", "train.log_every=1", "checkpoint.every=0", *args.settings)
    train(
        config,
        folder / "run",
        quiet=True,
        callbacks=[lambda it: seen.append((time.perf_counter(), it["reply_length"]))],
    )
    return [it[0] for it in seen], float(np.mean([it[1] for it in seen]))


def theirs(args: argparse.Namespace, folder: Path) -> tuple[list[float], float]:
    import datasets
    import transformers
    import trl

    ended = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ended.append(time.perf_counter())

    sizes = {"num_generations": args.group, "max_completion_length": args.tokens, "max_steps": 1 + args.steps}
    plain = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1 + args.steps}
    trainer = trl.GRPOTrainer(
        args.model,
        reward_funcs=lambda completions, **_: list(map(len, completions)),
        args=trl.GRPOConfig(str(folder), per_device_train_batch_size=args.replies, **sizes, **plain, **quiet),
        train_dataset=datasets.Dataset.from_list(ROWS),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return ended, trainer.state.log_history[0]["completions/mean_length"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="for jaxtrain")
    parser.add_argument("--model", default=MODEL)
    for name, default in {"replies": 16, "group": 8, "tokens": 64, "steps": 5, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, steps, lengths = parser.parse_args(), {ours: [], theirs: []}, {}
    with owning_the_process():
        for run in [ours, theirs] * args.rounds:
            with tempfile.TemporaryDirectory() as folder:
                ended, lengths[run] = run(args, Path(folder))
            steps[run] += np.diff(ended).tolist()
    seconds = np.transpose(list(steps.values()))
    row = *(f"{it:.1f}" for it in (*np.median(seconds, 0), *lengths.values())), ratio(seconds)
    print(table(("jaxtrain, s a step", "TRL", "jaxtrain's tokens a reply", "TRL's", "ratio"), [row], ">>>>>"))


if __name__ == "__main__":
    main()
