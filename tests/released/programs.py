"""The Python programs in the docs and examples of the release at 443e65a run unchanged: `make test-released`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxtrain.convert import convert

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASE = "443e65a"
# The blocks of models.md are pieces of the two examples.
PAGES = ("checkpoints", "huggingface", "notebooks", "pipelines", "planner", "python", "sweeps", "training")
SWEEP = """\
base: {model.layers: 1, train.steps: 2, checkpoint.every: 0}
gpus: 2
grid: {mesh.tp: [1], parallel.zero: [3]}
"""
MEASURED = """\
model,dp,tp,micro_batch,micro_batches,status,tokens_per_s_per_gpu
llama3-1b,8,1,1,32,ok,51000
llama3-1b,4,2,2,32,ok,46000
llama3-1b,2,4,4,32,ok,39000
"""


def released(path):
    return subprocess.run(
        ["git", "show", f"{RELEASE}:{path}"], cwd=ROOT, capture_output=True, check=True
    ).stdout.decode()


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout.decode()


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_programs_run_one_after_the_other(page):
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", released(f"docs/{page}.md"), re.DOTALL | re.MULTILINE))
    assert program
    Path("layouts.yaml").write_text(SWEEP)
    Path("runs.csv").write_text(MEASURED)
    if page == "huggingface":
        convert(HERE / "tuned/lora", "models/smol")
    saved = HERE / "later/dense/checkpoints/step_00000002"
    Path("program.py").write_text(program.replace("/full/path/runs/first/checkpoints/step_00000300", str(saved)))
    run("program.py")


def test_the_example_family_verifies_on_five_axes():
    Path("heron.py").write_text(released("examples/heron.py"))
    settings = ("model.family=heron", "model.experts=4", "--mesh", "dp=2,tp=2,cp=2,pp=2,ep=2")
    run("-m", "jaxtrain", "verify", "--import", "heron.py", *settings)


def test_the_example_script_trains():
    Path("own_training.py").write_text(released("examples/own_training.py"))
    assert "at step 2" in run("own_training.py", "train.steps=2")
