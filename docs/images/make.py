"""Draws the pictures in this folder again: `python docs/images/make.py`."""

import runpy
import tempfile
from pathlib import Path

from PIL import Image

from jaxtrain import planner, viz
from jaxtrain.config import load_config
from jaxtrain.experiments import sweep

HERE = Path(__file__).parent


def predicted_runs() -> viz.Results:
    with tempfile.TemporaryDirectory() as folder:
        grid = HERE.parents[1] / "notebooks/playbook_grid.yaml"
        sweep(grid, folder, predict=True, cluster="h100", notify=lambda line: None)
        return viz.results(folder)


def made_up_runs() -> viz.Picture:
    write = runpy.run_path(str(HERE.parents[1] / "tests/viz/samples.py"))["write_family_of_runs"]
    with tempfile.TemporaryDirectory() as folder:
        return viz.report(write(Path(folder), 10_000)).pictures[0]


if __name__ == "__main__":
    sharded = load_config("model.preset=llama3-8b", "parallel.zero=3", mesh="dp=2,tp=2,pp=2")
    runs = predicted_runs()
    experts = load_config("model.preset=qwen3-235b-a22b", mesh="dp=4,ep=16,tp=2,pp=8")
    pictures = {
        "mesh": viz.mesh(load_config("model.preset=llama3-8b", mesh="dp=4,tp=8,pp=2"), device=13),
        "mesh_1024": viz.mesh(experts, pick="all_to_all over ep", device=300),
        "runs": made_up_runs(),
        "shards": viz.weights(sharded, ["embed", "*.q", "*.out", "*.mlp_norm"]),
        "memory": viz.memory(load_config("model.preset=llama3-8b", mesh="dp=16"), recompute=["none", "full"]),
        "pipelines": viz.pipeline(["1f1b", "interleaved", "zero_bubble", "dualpipe_v"], stages=4, micro_batches=8),
        "ring": viz.ring_masks(cp=4),
        "plan": viz.plan(planner.plan(load_config("model.preset=llama3-405b"), 16384, "h100", top=5)),
        "scatter": runs.scatter(),
        "heat_map": runs.heat_map(),
    }
    for name, picture in pictures.items():
        path = HERE / f"{name}.png"
        path.unlink(missing_ok=True)  # The palette's copy lacks the mark that lets jaxtrain replace it.
        picture.save(path, scale=1.5)
        # A palette makes the file several times smaller.
        image = Image.open(path).convert("RGB")
        image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)
