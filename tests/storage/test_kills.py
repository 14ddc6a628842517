"""Every command that writes, among the files of other programs, killed at a random point and then run again.

Nothing that jaxtrain did not write changes, and nothing that was whole is lost. CI takes one draw of some cases.
`JAXTRAIN_KILL_DRAWS=50 pytest --all-cases tests/storage/test_kills.py` takes many of each.
"""

import csv
import dataclasses
import functools
import json
import os
import random
import shutil
import signal
from collections.abc import Callable

import pytest

from jaxtrain import planner
from jaxtrain.checkpoints.folders import find_checkpoint, list_checkpoints, step_of
from jaxtrain.data import prepare
from jaxtrain.monitoring.logged_rows import lines_and_rows
from tests.engine.saved_runs import RELEASED, SMALL, Bench, contents, files_under
from tests.storage import killing
from tests.training import write_text

DRAWS = int(os.environ.get("JAXTRAIN_KILL_DRAWS", "1"))
TEXTS = ["my notes\n", '{"version": 1, "step": 2, "loss": 0.5}\n', "version: 3\nmesh: dp=2\n", "name,model\na,b\n"]
BYSTANDERS = "notes.txt .lock .config.yaml config.yaml.unfinished .unfinished-thesis/one.tex .summary.json"
RUN_FILES = "config.yaml metrics.jsonl summary.json run.json timeline.json branch.json kernels.json layouts.json .lease"
IN_A_STORE = (
    "step_00000002/scores.json step_00000002/state/notes step_00000004.unfinished/notes step_best.unfinished/state/a "
    ".rehearsal-notes/one latest"
)
BESIDE_A_RUN = (
    "tensorboard/events.out wandb/debug.log earlier-run/metrics.jsonl metrics.jsonl.damaged config.yaml.edited "
    + " ".join(f"checkpoints/{name}" for name in IN_A_STORE.split())
)
TRAIN = "train {small} model.layers=1 data.train={inputs}/a.jsonl optimizer.schedule=constant optimizer.warmup_steps=1"
TRAIN += " checkpoint.every=2 checkpoint.keep=1 checkpoint.keep_every=6 --out out"


def whole_run(out):
    """Each step that a whole checkpoint holds, with its logged loss; and the milestone."""
    if not (saved := [each for each in list_checkpoints(out) if (each / "manifest.json").exists()]):
        return {}
    newest = max(find_checkpoint(out, step_of(each), notify=lambda line: None).step for each in saved)
    losses = {row["step"]: row["loss"] for _, row in lines_and_rows(out / "metrics.jsonl") if row}
    milestone = {"milestone": find_checkpoint(out, 6, notify=print).step} if newest >= 6 else {}
    return {step: losses[step] for step in range(1, newest + 1)} | milestone


def whole_export(out):
    if not ((out / "config.json").exists() or (out / "adapter_config.json").exists()):
        return {}
    return {name: digest for name, digest in contents(out).items() if not name.startswith(".")}


def whole_sweep(out):
    if (out / "results.csv").exists():
        assert all(row["status"] for row in csv.DictReader((out / "results.csv").read_text().splitlines()))
    results = {path.parent.name: json.loads(path.read_text())["result"] for path in out.glob("trials/*/result.json")}
    return {trial: result["loss"] for trial, result in results.items()}


def whole_page(out):
    return {"page": (out / "page.html").read_text().rstrip()[-7:]} if (out / "page.html").exists() else {}


def whole_profile(out):
    return {"profile": planner.load_cluster(out / "lab.yaml").version} if (out / "lab.yaml").exists() else {}


def whole_store(out):
    """The old store or the new. Checking may mend a store, so a copy is checked."""
    if not (out / "store.json").exists() or not json.loads((out / "store.json").read_text())["complete"]:
        return {}
    copy = shutil.copytree(out, out.with_name("copy"))
    documents = prepare(copy, copy)["documents"]
    shutil.rmtree(copy)
    return {"documents": documents}


@dataclasses.dataclass(frozen=True)
class Case:
    command: str
    whole: Callable
    """What is whole in `out`, as a dict that may only grow. It fails on anything that only passes for whole."""
    clashing: str
    """Names that the command uses. Another's file of that name may get it refused."""
    near: str = ""
    """Names that must not."""
    earlier: str | None = None
    """A command that has been run before."""
    needs_an_empty_folder: bool = False


MODEL_FILES = "config.json model.safetensors adapter_config.json tokenizer.json .unfinished-export/notes"
STORE_FILES = "store.json tokens.uint16 tokenizer/notes.txt tokenizer/tokenizer.json skipped.jsonl ends.crc32"
SWEEP_FILES, BESIDE_A_SWEEP = "results.csv sweep.json inputs.json", "trials/mine/settings.yaml slurm/a.sh .sweep.lock"
CALIBRATE = f"plan --calibrate {RELEASED}/sweep/results.csv --out out/lab.yaml"
REPORT = f"report {RELEASED}/dense --out out/page.html"
CASES = {
    "resume": Case(f"{TRAIN} train.steps=10", whole_run, RUN_FILES, BESIDE_A_RUN, f"{TRAIN} train.steps=2"),
    "train": Case(f"{TRAIN} train.steps=8", whole_run, f"{RUN_FILES} checkpoints", "checkpoints/latest tensorboard/a"),
    "lora": Case(f"{TRAIN} train.steps=8 lora.rank=2", whole_run, RUN_FILES, "checkpoints/latest"),
    "store": Case(
        f"{TRAIN} train.steps=8 checkpoint.store=out/store",
        whole_run,
        " ".join(f"{name} store/{name}" for name in RUN_FILES.split()),
        " ".join(f"store/{name}" for name in IN_A_STORE.split()),
        f"{TRAIN} train.steps=2 checkpoint.store=out/store",
    ),
    "convert": Case("convert {inputs}/run --shard-gb 1e-5 --out out", whole_export, MODEL_FILES, "", None, True),
    "adapter": Case("convert {inputs}/run --adapter --out out", whole_export, MODEL_FILES, "", None, True),
    "branch": Case(
        f"{TRAIN} train.steps=4 model.layers=3 checkpoint.load={{inputs}}/run checkpoint.load_optimizer=false",
        whole_run,
        f"{RUN_FILES} checkpoints/branched_from/notes checkpoints/branched_from.unfinished",
        "checkpoints/latest checkpoints/branched_from.txt",
    ),
    "doctor": Case("doctor --largest-mib 0.001 --storage out --out out/lab.yaml", whole_profile, "lab.yaml"),
    "sweep": Case(
        "sweep {inputs}/3.yaml --out out", whole_sweep, SWEEP_FILES, BESIDE_A_SWEEP, "sweep {inputs}/1.yaml --out out"
    ),
    "first sweep": Case("sweep {inputs}/3.yaml --out out", whole_sweep, SWEEP_FILES, BESIDE_A_SWEEP),
    "calibrate": Case(CALIBRATE, whole_profile, "lab.yaml", ".lab.yaml"),
    "calibrate again": Case(CALIBRATE, whole_profile, "lab.yaml", earlier=CALIBRATE),
    "prepare": Case("prepare {inputs}/a.jsonl --out out", whole_store, STORE_FILES, "", None, True),
    "prepare again": Case(
        "prepare {inputs}/b.jsonl --overwrite --out out",
        whole_store,
        STORE_FILES,
        earlier="prepare {inputs}/a.jsonl --out out",
    ),
    "report": Case(REPORT, whole_page, "page.html", ".page.html"),
    "report again": Case(REPORT, whole_page, "page.html", earlier=REPORT),
}


class Stage:
    """Every command runs in one folder, since a run records its store's path."""

    def __init__(self, root):
        self.root, self.folder, self.out = root, root / "work", root / "work/out"
        for first, name in enumerate("ab"):
            write_text(root / f"{name}.jsonl", first)
        for count in (1, 3):
            (root / f"{count}.yaml").write_text(f"grid: {{optimizer.lr: {[0.1, 0.2, 0.3][:count]}}}")
        bench = Bench("lora.rank=2")
        with bench.open(root / "run") as run:
            run.save(bench.program.init_state(), bench.progress(1))

    def run(self, command, *kill):
        return killing.run(self.folder, command.format(inputs=self.root, small=" ".join(SMALL)).split(), *kill)

    def reset(self, source=None):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(source, self.folder) if source else self.out.mkdir(parents=True)

    @functools.cache  # noqa: B019
    def unbroken(self, name):
        """The folder that the case starts from, what is whole at its end, and how many changes it takes."""
        self.reset()
        case = CASES[name]
        if case.earlier:
            assert self.run(case.earlier)[0] == 0
        start = shutil.copytree(self.folder, self.root / f"before {name}")
        status, output, changes = self.run(case.command)
        assert status == 0 and case.whole(self.out), output
        return start, case.whole(self.out), changes


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("kills"))


def strew(out, names, draw):
    """Writes those that are free, and returns them."""
    for path in (out / name for name in names):
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(draw.choice(TEXTS))
            yield path


def identities(paths):
    return {path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.slow
@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_kill_among_the_files_of_others(name, seed, stage, record_property):
    case, draw, out = CASES[name], random.Random(f"{name} {seed}"), stage.out
    start, expected, changes = stage.unbroken(name)
    stage.reset(start)
    before, inputs = case.whole(out), contents(stage.root / "run")
    near = [] if case.needs_an_empty_folder and draw.random() < 0.8 else f"{BYSTANDERS} {case.near}".split()
    clashing = [draw.choice(case.clashing.split())] if draw.random() < 0.25 else []
    theirs = identities(strew(out, [*clashing, *(each for each in near if draw.random() < 0.5)], draw))
    may_refuse = any(out / each in theirs for each in clashing) or (case.needs_an_empty_folder and theirs)
    own_before = set(files_under(out))

    for _ in range(draw.choice([1, 1, 2])):
        status, output, _ = stage.run(case.command, draw.randint(1, changes), draw.choice([0, 0, draw.random() / 50]))
        record_property("status", status)
        assert identities(theirs) == theirs
        if status == 2 and may_refuse:
            assert "Traceback" not in output and own_before <= set(files_under(out))
            return
        assert status in (0, -signal.SIGKILL), output
        if not may_refuse:
            assert before.items() <= (before := case.whole(out)).items() <= expected.items()  # noqa: RUF018
        if case.whole is whole_export and before:
            assert before == expected
            return  # It is finished, and is never made again in the same folder.

    status, output, _ = stage.run(case.command)
    assert identities(theirs) == theirs and contents(stage.root / "run") == inputs
    assert (status == 2 and may_refuse) or (status == 0 and case.whole(out) == expected), output
