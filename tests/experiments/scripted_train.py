"""Stands in for `train`, to end in each way that a trial can. The seed picks the ending."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

FINISH, OUT_OF_MEMORY, RAISE, HANG, REFUSE, KILLED, INTERRUPT_SWEEP, LOG_NOTHING, BY_RATE = range(9)

if __name__ == "__main__":
    text, run = Path(sys.argv[1]).read_text(), Path(sys.argv[3])
    run.mkdir(exist_ok=True)
    with (run / "starts").open("a") as starts:
        print(json.dumps([os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), sys.argv[4:]]), file=starts)
    ending = int(os.environ.get("ENDING") or text.partition(" seed: ")[2].split()[0])
    (run / "config.yaml").write_text(text.replace("dp=-1", "dp=2"))
    if ending == OUT_OF_MEMORY:
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")
    if ending == RAISE:
        raise ValueError("a fault")
    if ending == INTERRUPT_SWEEP:
        os.kill(os.getppid(), signal.SIGTERM)
    if ending in (HANG, INTERRUPT_SWEEP):
        time.sleep(600)
    if ending == REFUSE:
        print("error: data.train: no such file.", file=sys.stderr)
        sys.exit(2)
    if ending == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    rows = [
        {"step": step, "loss": 6 - step / 2, "tokens_per_s": speed, "mfu": speed / 1e4, "peak_memory_gib": 1 + step}
        for step, speed in enumerate([1, 2, 4000, 3000, 50], 1)
    ]
    rows[-1]["eval/held/loss"] = 3.75
    if ending == BY_RATE:
        # The best rate is 0.01. One of 1 blows up and runs fastest, and one of 100 ends in NaN.
        lr = float(text.partition(" lr: ")[2].split()[0])
        for row in rows:
            row |= {"tokens": 100 * row["step"], "tokens_per_s": 1000 * (1 + lr)}
            if row["step"] > 2:
                row |= (
                    {"loss": None, "skipped": "non-finite gradient"} if lr > 1 else {"loss": 40 if lr == 1 else 3 - lr}
                )
        rows[-1]["eval/held/loss"] = 3 + abs(math.log10(lr) + 2)
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if ending in (FINISH, BY_RATE)))
    sys.exit(3 * (rows[-1]["loss"] is None))
