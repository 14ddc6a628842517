"""The speed and memory of `prepare`, beside the tokenizer library's own, the loader's speed, and the loop's wait.

python benchmarks/data.py [--tokenizer NAME] [--megabytes 6] [--repeats 3] [--prepare-only]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import tokenizers

from jaxtrain.config import load_config
from jaxtrain.data import load_tokenizer, open_training_data, prepare
from jaxtrain.data.raw.files import find_files
from jaxtrain.data.store import token_store
from jaxtrain.job.cpu_memory import owning_the_process
from jaxtrain.settings.data import BUILT_IN

DOCUMENT_CHARACTERS = 3000
LIBRARY_BATCH = 1000
PEAK_MEMORY = """
import re, sys
from jaxtrain.data import prepare
prepare(*sys.argv[1:], overwrite=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def documents(megabytes: float) -> list[str]:
    text = "".join(file.path.read_text(encoding="utf-8") for file in find_files([BUILT_IN]).files)
    pieces = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return list(itertools.islice(itertools.cycle(pieces), round(megabytes * 1e6 / DOCUMENT_CHARACTERS)))


def write_rows(path: Path, texts: list[str], times: int = 1) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts) * times)
    return path


def write_tokenizer(name: str | None, texts: list[str], folder: Path) -> Path:
    if name:
        load_tokenizer(name).save(folder)
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(texts[::4], 8192, special_tokens=["<|endoftext|>"], show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare_prepare(rows: Path, texts: list[str], tokenizer: Path, repeats: int, seconds: Callable) -> None:
    """Both sides load the tokenizer. The library gets its texts in memory, and its ids are not even read."""

    def library(method: str) -> None:
        loaded = tokenizers.Tokenizer.from_file(str(tokenizer))
        encode = getattr(loaded, method)
        for start in range(0, len(texts), LIBRARY_BATCH):
            encode(texts[start : start + LIBRARY_BATCH])

    tokens = prepare(rows, rows.with_name("store"), tokenizer)["tokens"]
    runs = {
        "prepare": lambda: prepare(rows, rows.with_name("store"), tokenizer, overwrite=True),
        "encode_batch": lambda: library("encode_batch"),
        "encode_batch_fast": lambda: library("encode_batch_fast"),
    }
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(repeats)]
    print(f"prepare: {spread([tokens / 1e6 / times['prepare'] for times in rounds])} million tokens/s")
    for name in list(runs)[1:]:
        ratios = spread([times[name] / times["prepare"] for times in rounds])
        print(f"  over the speed of {name}: {ratios}; target 0.8")


def compare_memory(folder: Path, texts: list[str], tokenizer: Path) -> None:
    peaks = []
    for times in (1, 10):
        rows = write_rows(folder / "large.jsonl", texts, times)
        command = [sys.executable, "-c", PEAK_MEMORY, rows, folder / "large", tokenizer]
        peaks.append(int(subprocess.run(command, check=True, capture_output=True).stdout) / 1024)
    print(f"  peak memory: {peaks[0]:.0f} MiB, and {peaks[1]:.0f} MiB at ten times the input")


def loader_of(train: object, seq_len: int) -> tuple[Callable[[], None], float]:
    """A function that reads some steps, and the millions of tokens in them."""
    steps, rows = 16, max(32, 2**15 // seq_len)
    settings = {"data": {"train": train, "seq_len": seq_len}, "train": {"global_batch": rows}}
    data = open_training_data(load_config("model.vocab=1000000", settings))
    position = data.start()

    def read() -> None:
        nonlocal position
        for step in range(1, steps + 1):
            plan = data.plan(step, position)
            plan.read(0, plan.rows)
            position = plan.next_position

    return read, steps * rows * seq_len / 1e6


def measure_loader(train: object, seq_len: int, repeats: int, seconds: Callable) -> list[float]:
    read, millions = loader_of(train, seq_len)
    return [millions / seconds(read) for _ in range(repeats)]


def compare_checking(store: str, seq_len: int, repeats: int, seconds: Callable) -> list[float]:
    """The same rows with and without the checks, in turn. No check is remembered, so a small store stands for any."""
    checked, _ = loader_of(store, seq_len)
    with mock.patch.object(token_store, "Checked", lambda array, error: array):
        bare, _ = loader_of(store, seq_len)
    return [statistics.median(seconds(checked) / seconds(bare) for _ in range(15)) for _ in range(repeats)]


def write_labelled_store(path: Path, texts: list[str], tokenizer: Path) -> str:
    path.write_text("".join(json.dumps({"prompt": text[:200], "completion": text[200:400]}) + "\n" for text in texts))
    return prepare(path, path.with_suffix(""), tokenizer)["store"]


def measure_wait(store: str, out: Path) -> None:
    """The tiny model is the hard case: its steps are the shortest."""
    from jaxtrain.engine.loop import train

    vocab = load_tokenizer(Path(store, "tokenizer")).vocab_size
    config = load_config(f"data.train={store}", f"model.vocab={vocab}", "train.steps=10", "checkpoint.every=0")
    summary = train(config, out, quiet=True)
    print(f"the training loop waits for data {summary.data_wait_fraction:.3%} of the time; target under 1%")


@owning_the_process()  # As in a command.
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="a file or a name (default: a byte-level BPE of 8,192, trained here)")
    parser.add_argument("--megabytes", type=float, default=6)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU seconds, on a busy machine")
    parser.add_argument("--prepare-only", action="store_true", help="leave out the loader and the loop")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    def seconds(work: Callable[[], object]) -> float:
        start = clock()
        work()
        return clock() - start

    print(f"{os.cpu_count()} cores, {args.megabytes:g} MB of JSON Lines; median (least to most) of {args.repeats}")
    with tempfile.TemporaryDirectory() as name:
        folder, texts = Path(name), documents(args.megabytes)
        os.environ["JAXTRAIN_CACHE"] = name
        tokenizer = write_tokenizer(args.tokenizer, texts, folder)
        compare_prepare(write_rows(folder / "rows.jsonl", texts), texts, tokenizer, args.repeats, seconds)
        if sys.platform == "linux":
            compare_memory(folder, texts, tokenizer)
        if args.prepare_only:
            return
        store = str(folder / "store")
        mixture = [{"path": store, "name": f"copy {index}", "weight": index} for index in range(1, 9)]
        print("one loader process, from the page cache, in million tokens/s; target 2")
        for (kind, train), seq_len in itertools.product((("one store", store), ("8 mixed", mixture)), (128, 4096)):
            print(f"  {kind}, rows of {seq_len}: {spread(measure_loader(train, seq_len, args.repeats, seconds))}")
        print("the loader's time with a store's blocks checked, over that without; target under 1.1")
        labelled = write_labelled_store(folder / "labelled.jsonl", texts, tokenizer)
        for (kind, train), seq_len in itertools.product((("text", store), ("with labels", labelled)), (128, 4096)):
            print(f"  {kind}, rows of {seq_len}: {spread(compare_checking(train, seq_len, args.repeats, seconds))}")
        measure_wait(store, folder / "run")


if __name__ == "__main__":
    main()
