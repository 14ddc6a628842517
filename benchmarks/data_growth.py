"""How `prepare`'s time and memory grow with a prompt, a chat and the number of files, and its speed beside a release's.

python -m benchmarks.data_growth [--release CHECKOUT] [--repeats 3] [--cpu-time]

Each figure comes from a process of its own. Its time leaves out the imports, and its memory is what it adds to them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data import documents, spread, write_tokenizer

CHECKOUT = Path(__file__).parents[1]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)
MEASURED = """
import json, re, sys, time
from jaxtrain.data import prepare
from jaxtrain.data.tokenising import chat_text
from jaxtrain.job.cpu_memory import owning_the_process
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
clock, source, out, tokenizer, template = getattr(time, sys.argv[1]), *sys.argv[2:]
with owning_the_process():
    start, before = clock(), peak()
    prepare(source, out, tokenizer, chat_template=template)
print(json.dumps([clock() - start, peak() - before]))
"""
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look_up", "arguments": {"n": 1}}}]}


class Cost(NamedTuple):
    seconds: float
    mib: float


def lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def turns(text: str, count: int, first: int = 0) -> list[dict[str, Any]]:
    starts = (200 * (first + index) % (len(text) - 200) for index in range(count))
    return [
        {"role": ("user", "assistant")[index % 2], "content": text[at : at + 200]} for index, at in enumerate(starts)
    ]


def growing_inputs(text: str) -> dict[str, Callable[[int], dict[str, str]]]:
    """For each case, from a factor to its files by name."""

    def one(row: dict[str, Any]) -> dict[str, str]:
        return {"a.jsonl": lines([row])}

    tool_loop = [CALL, {"role": "tool", "content": text[:200]}]
    return {
        "a text of 2 MB": lambda times: one({"text": text * times}),
        "a prompt of 2 MB": lambda times: one({"prompt": text * times, "completion": " Yes."}),
        "a question of 2 MB": lambda times: one({"instruction": text * times, "output": "Yes."}),
        "a chat of 1,000 messages": lambda times: one({"messages": turns(text, 1000 * times)}),
        "one turn of 499 calls": lambda times: one({"messages": turns(text, 1) + tool_loop * 499 * times}),
        "1,000 files of text": lambda times: {f"{n}.txt": f"{n} {text[:500]}" for n in range(1000 * times)},
        "1,000 tables": lambda times: {f"{n}.csv": f"id,text\n{n},Row {n}\n" for n in range(1000 * times)},
    }


def usual_inputs(texts: list[str]) -> dict[str, dict[str, str]]:
    text, short = "".join(texts), [each[start : start + 100] for each in texts for start in range(0, 3000, 100)]
    return {
        "documents": {"a.jsonl": lines([{"text": each} for each in texts] * 3)},
        "short rows with other fields": {"a.jsonl": lines([{"id": 1, "text": each, "url": "x"} for each in short] * 3)},
        "plain text": {"a.txt": text * 3},
        "a table": {"a.csv": "id,text\n" + "".join('1,"{}"\n'.format(each.replace('"', '""')) for each in texts) * 3},
        "completions": {"a.jsonl": lines([{"prompt": each[:2000], "completion": each[2000:]} for each in texts] * 2)},
        "chats of 6 messages": {"a.jsonl": lines([{"messages": turns(text, 6, 6 * n)} for n in range(1500)])},
        "pairs": {"a.jsonl": lines([{"prompt": each, "chosen": " Yes.", "rejected": " No."} for each in short])},
    }


def measure(files: dict[str, str], tokenizer: Path, clock: str, checkout: Path = CHECKOUT) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "in")).mkdir()
        for file, content in files.items():
            (folder / file).write_text(content, encoding="utf-8")
        command = [sys.executable, "-c", MEASURED, clock, folder, Path(name, "out"), tokenizer, TEMPLATE]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, cwd=name, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return Cost(*json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="a checkout of the release to compare with")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU seconds, on a busy machine")
    args = parser.parse_args()
    clock, texts = "process_time" if args.cpu_time else "perf_counter", documents(2)
    with tempfile.TemporaryDirectory() as name:
        tokenizer = write_tokenizer(None, texts, Path(name))
        print("at ten times the input; target: neither grows more than ten times")
        for case, files in growing_inputs("".join(texts)).items():
            rounds = [[measure(files(times), tokenizer, clock) for times in (1, 10)] for _ in range(args.repeats)]
            small, large = rounds[0]
            time = spread([large.seconds / small.seconds for small, large in rounds])
            print(f"  {case}: {time} times {small.seconds:.2f} s; {small.mib:.0f} MiB, then {large.mib:.0f} MiB")
        if not args.release:
            return
        print("speed over the release's; target 1")
        for case, files in usual_inputs(texts).items():
            sides = (args.release.absolute(), CHECKOUT)
            rounds = [[measure(files, tokenizer, clock, side) for side in sides] for _ in range(args.repeats)]
            print(f"  {case}: {spread([then.seconds / now.seconds for then, now in rounds])}")


if __name__ == "__main__":
    main()
