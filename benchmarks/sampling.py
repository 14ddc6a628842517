"""Sampling beside `transformers.generate` on the CPU, in turns, once both are warm. Both take the likeliest tokens."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain.engine import generation
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.job.cpu_memory import owning_the_process
from jaxtrain.job.launchers import Process
from jaxtrain.text import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The prompts, the range of their lengths, and the new tokens of each.
CASES = {"one": (1, (48, 48), 64), "many": (64, (8, 128), 32)}


def in_turns(contenders: list[Callable[[], Any]], rounds: int) -> tuple[list[Any], np.ndarray]:
    """Each one's result, and the seconds of each round, after one that warms them."""
    results, seconds = [], []
    for run in contenders * (1 + rounds):
        began = time.perf_counter()
        results.append(run())
        seconds.append(time.perf_counter() - began)
    return results[-len(contenders) :], np.reshape(seconds, (-1, len(contenders)))[1:]


def ratio(seconds: np.ndarray) -> str:
    by_turn = seconds[:, 1] / seconds[:, 0]
    return f"{statistics.median(by_turn):.2f} ({by_turn.min():.2f}–{by_turn.max():.2f})"


def compare(name: str, cases: list[str], rounds: int) -> str:
    placed = generation.place(generation.open_model(name, None, None, print), "fp32", None, "cpu", Process(), print)

    import torch
    import transformers

    from jaxtrain.engine.continuing import Rules
    from jaxtrain.sampling.scheduling import Request

    theirs, rows = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for count, (shortest, longest), new in map(CASES.__getitem__, cases):
        random = np.random.default_rng(0)
        prompts = [random.integers(20, 9000, n) for n in random.integers(shortest, longest + 1, count)]
        padded = torch.tensor(np.stack([np.pad(it, (max(map(len, prompts)) - len(it), 0)) for it in prompts]))
        requests, rules = [Request(it.tolist(), new, ()) for it in prompts], Rules(Decoding(temperature=0), ())
        options = {"attention_mask": padded > 0, "max_new_tokens": new, "do_sample": False, "eos_token_id": None}
        contenders = [
            lambda requests=requests, rules=rules: [it.ids for it in placed.replies(requests, rules)],
            lambda padded=padded, options=options, new=new: theirs.generate(padded, **options)[:, -new:].tolist(),
        ]
        (ours, expected), seconds = in_turns(contenders, rounds)
        speeds = (f"{count * new / it:,.1f}" for it in np.median(seconds, 0))
        equal = sum(a == b for a, b in zip(ours, expected, strict=True))
        rows.append((f"{count} of {shortest} to {longest}", str(new), *speeds, ratio(seconds), f"{equal} of {count}"))
    return table(("prompts", "new tokens", "jaxtrain, tokens/s", "transformers", "ratio", "equal"), rows, "<>>>>>")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=" or ".join(CASES))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with owning_the_process():
        print(compare(args.model, args.cases or list(CASES), args.rounds))


if __name__ == "__main__":
    main()
