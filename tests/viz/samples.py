"""Made-up runs, in the playbook's columns and in a run folder."""

import dataclasses
import json
import math
import random

from jaxtrain.checkpoints import lineage
from jaxtrain.config import load_config, to_yaml
from jaxtrain.experiments import sweep
from jaxtrain.experiments.folder import SweepFolder
from jaxtrain.monitoring import timeline
from jaxtrain.monitoring.summary import Summary

RUNS = """\
name,model,nodes,dp,tp,pp,zero,micro_batch,micro_batches,seq_len,status,tokens_per_s_per_gpu,peak_reserved_gib
first,playbook-8b,1,2,4,1,1,1,128,4096,ok,6000.5,60.25
second,playbook-8b,1,1,8,1,0,2,128,4096,ok,5000.5,41.5
third,playbook-8b,1,8,1,1,0,1,32,4096,oom,,
fourth,playbook-8b,4,8,2,2,1,1,32,4096,ok,5500.25,38.75
fifth,playbook-1b,1,8,1,1,0,2,16,4096,ok,40000.5,55.5
sixth,playbook-80b,4,32,1,1,0,1,8,4096,oom,,
"""


def write_run(folder, steps=40):
    rows = [
        {"step": step, "loss": 2 + 4 / math.sqrt(step), "grad_norm": 1 / step, "lr": 1e-3, "tokens": 4096 * step}
        | {"step_time_s": 0.5, "tokens_per_s": 8192.0, "mfu": 0.4, "hfu": 0.45, "peak_memory_gib": 12.5}
        for step in range(1, steps + 1)
    ]
    rows[9] |= {"loss": None, "grad_norm": None, "skipped": "non-finite gradient"}
    rows[-1] |= {"eval/<b>held</b>/loss": 2.75, "expert_load": [[0.75, 0.25], [0.5, 0.5]]}
    folder.mkdir()
    (folder / "config.yaml").write_text(to_yaml(load_config(mesh="dp=2")))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_long_run(folder, steps, *settings, spikes=(), starts=(), parent=None):
    """Noisy, as a real run is. `starts` are pairs of a step and a mesh, and `parent` is a folder and a step."""
    noise, before = (
        random.Random(folder.parent.name if folder.name == "run" else folder.name),
        parent[1] if parent else 0,
    )
    folder.mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            seconds, late = noise.gauss(0.5, 0.01), step / steps
            loss = 2 + 9 / math.sqrt(before + step) + noise.gauss(0, 0.02) - 0.1 * late * bool(parent)
            row = {"step": step, "loss": loss, "grad_norm": noise.gauss(0.6, 0.05), "lr": 3e-4 * (1.1 - late)}
            row |= {"tokens": 4096 * step, "step_time_s": seconds, "tokens_per_s": 4096 / seconds, "mfu": 0.2 / seconds}
            row |= {"hfu": 0.22 / seconds, "data_wait_s": noise.random() / 1e4, "peak_memory_gib": 61.25 + late}
            if step in spikes:
                row |= {"loss": 47.5, "grad_norm": 812.0}
            if step % (steps // 10) == 0:
                row["eval/web/loss"] = loss + 0.1
            file.write(json.dumps(row) + "\n")
    (folder / "config.yaml").write_text(to_yaml(load_config(*settings, mesh=starts[-1][1] if starts else "dp=4")))
    earlier = []
    for step, mesh in starts:
        start = timeline.Start(began_at=100 * len(earlier), mesh=mesh, processes=1, from_step=step, last_step=steps)
        start.seconds = {"steps": 90.0, "starting": 10.0}
        if earlier:
            earlier[-1].last_step = step + 7
        earlier = timeline.Timeline(folder, earlier, start).starts
    if parent:
        lineage.record_branch(folder, *parent)
    return folder


def write_diverged_run(folder, *settings):
    """It skips a spike at step 12, blows up after step 20, and has no finite gradient from step 31."""
    write_long_run(folder, 50, "optimizer.lr=300", *settings, starts=[(0, "dp=1")])
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rows[11]["skipped"] = "gradient spike"
    for row in rows:
        row["lr"] *= 1e6
        if row["step"] > 20:
            row.pop("eval/web/loss", None)
            row |= {"loss": 10.0 ** (row["step"] - 20), "grad_norm": 1e9}
        if row["step"] > 30:
            row |= {"loss": None, "grad_norm": None, "skipped": "non-finite gradient"}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    fields = dict.fromkeys(field.name for field in dataclasses.fields(Summary))
    Summary(**fields | {"status": "diverged", "out": folder, "step": 50, "goodput": 0.0}).save()
    return folder


def known_law(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def write_ladder(file, out):
    """The results of a sweep, without its runs. The best rate falls as FLOPs^-0.1, and the best batch grows as ^0.3."""
    noise, folder = random.Random(0), SweepFolder(out)
    for row in sweep(file, out, dry_run=True, notify=lambda line: None):
        tokens = float(row["train.tokens"])
        flops = 6 * row["parameters"] * tokens
        misses = math.log(row["lr"] / (0.1 * flops**-0.1)), math.log(row["batch_tokens"] / (0.3 * flops**0.3))
        loss = known_law(row["parameters"], tokens) * (1 + 0.004 * sum(it**2 for it in misses)) * noise.gauss(1, 0.0005)
        figures = {"loss": loss, "eval_loss": loss, "tokens": tokens, "flops": flops, "tokens_per_s_per_gpu": 1e4}
        folder.trial(key := row["folder"].partition("/")[2]).mkdir(exist_ok=True)
        folder.record(key, {"status": "ok", "gpus": 1} | figures, None)
    folder.write_results()
    return out


def write_family_of_runs(folder, steps):
    """A run that spiked, lost a node and came back; a branch of it; and a stranger."""
    tenth = steps // 10
    starts = [(0, "dp=4"), (3 * tenth, "dp=4"), (5 * tenth, "dp=2")]
    base = write_long_run(folder / "base", steps, spikes=[4 * tenth + 21], starts=starts)
    write_long_run(folder / "anneal", 3 * tenth, "optimizer.lr=1e-4", parent=(base, 8 * tenth))
    write_long_run(folder / "other", 6 * tenth, "parallel.zero=3")
    return folder
