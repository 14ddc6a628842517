"""Writes the fixtures of this folder with release 0.1.0, which is commit 8e4715e. They never need writing again.

    git worktree add ../released 8e4715e
    PYTHONPATH=../released python tests/released/make.py stored branch interface counts

`counts` adds the installed JAX's figures to counts.json, so run it once for each JAX.
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "conftest.py"))  # The tests' devices and flags.

TRAINING = (
    "data.seq_len=16 train.global_batch=4 train.precision=fp32 optimizer.schedule=constant optimizer.warmup_steps=1 "
    "optimizer.lr=0.01 checkpoint.keep=1 train.seed=7 "
)
SHAPE = "model.layers=2 model.hidden=8 model.heads=2 model.kv_heads=1 model.mlp=8 model.init_std=0.3 "
RUNS = {
    "dense": ("dp=2", TRAINING + SHAPE + "data.train=store"),
    "experts": ("ep=2", TRAINING + SHAPE + "data.train=text.jsonl model.experts=4 model.top_k=2 model.tied=true"),
    "imported": ("dp=1", TRAINING + "data.train=store data.tokenizer=bytes model.init_from=huggingface"),
}
SAVED_STEP, LAST_STEP = 3, 6
SWEEP = """\
version: 1
base: {model: {layers: 1, hidden: 8, heads: 2, mlp: 8, kv_heads: 1}, data: {train: synthetic, seq_len: 8}}
gpus: 1
runs:
  - {name: fixed, mesh: dp=1, train.steps: 2, checkpoint.every: 0}
  - {name: planned, mesh: auto, train.steps: 2, checkpoint.every: 0}
"""
# Only named, never run. With `auto`, a trial's name covers just the keys that were set.
PRESETS_SWEEP = """\
base: {version: 1, data.train: synthetic}
gpus: 8
grid: {mesh: [dp=8, auto], model.preset: [%s]}
"""
SMALL = (
    "model.layers=4 model.hidden=32 model.heads=4 model.kv_heads=2 model.mlp=48 data.seq_len=32 train.global_batch=8 "
)
EXPERTS = "model.experts=4 model.top_k=2 "
LAYOUTS = [
    ("dp=1", "parallel.zero=0 train.recompute=none"),
    ("dp=2", "parallel.zero=1 train.recompute=selective train.micro_batch=2 train.precision=bf16"),
    ("dp=2,tp=4", "parallel.zero=2 train.recompute=full model.tied=true"),
    ("dp=2,cp=2", "parallel.zero=3 model.qk_norm=true model.qkv_bias=true"),
    ("dp=2,pp=2", "parallel.zero=1 parallel.schedule=zero_bubble train.recompute=selective"),
    ("tp=2,pp=2", "parallel.schedule=interleaved train.recompute=full"),
    ("dp=2,ep=2", EXPERTS + "parallel.zero=2 train.recompute=selective"),
    ("dp=2,tp=2,cp=2,pp=2,ep=2", EXPERTS + "parallel.zero=3 parallel.schedule=dualpipe_v"),
]
# Those of docs/python.md that are in no `__all__`.
DOCUMENTED = {
    "errors": ["InputError"],
    "engine.loop": ["train"],
    "engine.devices": ["simulate"],
    "engine.explanation": ["explain"],
    "engine.verification": ["verify"],
    "engine.gpu_target": ["compile_for"],
    "evaluate": ["evaluate"],
    "generate": ["generate"],
    "convert": ["convert"],
}


def write(name, content):
    (HERE / name).write_text(json.dumps(content, indent=1) + "\n")


def write_huggingface_model(folder):
    import numpy as np
    from safetensors.numpy import save_file

    layer = {"input_layernorm.weight": (8,), "post_attention_layernorm.weight": (8,), "self_attn.o_proj.weight": (8, 8)}
    for name, rows in (("q", 8), ("k", 4), ("v", 4)):
        layer |= {f"self_attn.{name}_proj.weight": (rows, 8), f"self_attn.{name}_proj.bias": (rows,)}
    layer |= {"mlp.gate_proj.weight": (12, 8), "mlp.up_proj.weight": (12, 8), "mlp.down_proj.weight": (8, 12)}
    shapes = {"embed_tokens.weight": (257, 8), "norm.weight": (8,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}": rng.normal("norm" in name, 0.3, shape).astype("float32") for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "qwen2", "vocab_size": 257, "hidden_size": 8, "intermediate_size": 12}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def make_paths_relative(folder, root):
    from jaxtrain.engine.checkpoint_files import encode_manifest

    for path in folder.rglob("*"):
        if path.is_file() and root.encode() in (content := path.read_bytes()):
            content = content.decode().replace(f"{root}/", "").encode()
            if content.startswith(b'{"crc32"'):
                content = encode_manifest({key: it for key, it in json.loads(content).items() if key != "crc32"})
            path.write_bytes(content)


def stored():
    from jaxtrain.config.presets import PRESETS
    from jaxtrain.engine.summary import default_folder

    from jaxtrain import planner
    from jaxtrain.config import load_config
    from jaxtrain.data import prepare
    from jaxtrain.engine.loop import train
    from jaxtrain.experiments import sweep
    from jaxtrain.experiments.sweep_file import read_sweep

    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        lines = (json.dumps({"text": f"{n} times {n} is {n * n}" + "!" * (n % 7)}) + "\n" for n in range(40))
        Path("text.jsonl").write_text("".join(lines))
        prepare(["text.jsonl"], "store")
        write_huggingface_model(Path("huggingface"))
        runs = {}
        for name, (mesh, settings) in RUNS.items():
            train(load_config(*settings.split(), f"train.steps={SAVED_STEP}", mesh=mesh), name, quiet=True)
            shutil.copytree(name, "resumed")
            train(load_config(*settings.split(), f"train.steps={LAST_STEP}", mesh=mesh), "resumed", quiet=True)
            rows = map(json.loads, Path("resumed/metrics.jsonl").read_text().splitlines())
            runs[name] = {"mesh": mesh, "settings": settings, "losses": [row["loss"] for row in rows]}
            shutil.rmtree("resumed")
        planner.save_cluster(planner.load_cluster("playbook-fast"), "profile.yaml")
        Path("sweep.yaml").write_text(SWEEP)
        sweep("sweep.yaml", "sweep", platform="cpu")
        Path("presets.yaml").write_text(PRESETS_SWEEP % ", ".join(PRESETS))
        trials = {trial.name: trial.key for trial in read_sweep("presets.yaml")[1]}
        configs = {name: load_config(f"model.preset={name}", "data.train=synthetic") for name in PRESETS}
        folders = {name: default_folder(config, "data").name for name, config in configs.items()}
        write("stored.json", {"saved_step": SAVED_STEP, "runs": runs, "trials": trials, "default_folders": folders})
        for log in Path().rglob("log.txt"):
            log.unlink()
        make_paths_relative(Path(), root)
        shutil.rmtree(HERE / "stored", ignore_errors=True)
        shutil.copytree(root, HERE / "stored", ignore=shutil.ignore_patterns("*.lock", "tensorboard"))


def branch():
    """Of a run with phases, which that release counted from 1 again."""
    from jaxtrain.config import load_config
    from jaxtrain.engine.loop import train

    phases = "data.phases=[{step: 2, global_batch: 8}, {step: 5, global_batch: 2}]"
    settings = [*(TRAINING + SHAPE).split(), "model.layers=1", "data.train=store", phases, f"train.steps={SAVED_STEP}"]
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        shutil.copytree(HERE / "stored" / "store", "store")
        train(load_config(*settings), "parent", quiet=True)
        train(load_config("parent/config.yaml", "checkpoint.load=parent"), "branch", quiet=True)
        shutil.copytree("branch", "resumed")
        train(load_config("branch/config.yaml", f"train.steps={LAST_STEP}"), "resumed", quiet=True)
        rows = map(json.loads, Path("resumed/metrics.jsonl").read_text().splitlines())
        known = json.loads((HERE / "stored.json").read_text())
        write("stored.json", known | {"branch_losses": [row["loss"] for row in rows]})
        make_paths_relative(Path("branch"), root)
        shutil.copytree("branch", HERE / "stored" / "branch", ignore=shutil.ignore_patterns("*.lock", "tensorboard"))


def parameters_of(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [
        f"{each.name} {each.kind.name} {'required' if each.default is each.empty else 'optional'}"
        for each in parameters
    ]


def interface():
    from jaxtrain.config.messages import fields_of

    from jaxtrain.__main__ import COMMANDS
    from jaxtrain.config import Config

    names, flags = {}, {}
    manual = " ".join(path.read_text() for path in (HERE.parents[1] / "docs").glob("*.md"))
    for name in ("config", "data", "experiments", "planner", "schedules", "viz", *DOCUMENTED):
        module = importlib.import_module(f"jaxtrain.{name}")
        shown = (it for it in DOCUMENTED.get(name) or module.__all__ if re.search(rf"[`. ]{it}\b[`(,\n]", manual))
        for member in shown:
            names[f"jaxtrain.{name}:{member}"] = parameters_of(getattr(module, member))
    for name in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            importlib.import_module(f"jaxtrain.{name}").main(["--help"])
        flags[name] = re.findall(r"^  (--[\w-]+)", text.getvalue(), re.MULTILINE)
    write("interface.json", {"names": names, "flags": flags, "keys": [key for key, _ in fields_of(Config)]})


def counts():
    import jax

    from jaxtrain.config import load_config, resolve
    from jaxtrain.engine.explanation import explain

    known = json.loads((HERE / "counts.json").read_text()) if (HERE / "counts.json").exists() else {}
    for mesh, settings in LAYOUTS:
        found = explain(resolve(load_config(*(SMALL + settings).split(), mesh=mesh))).to_json()
        moved = {f"{each['kind']} {','.join(each['axes'])}": each["bytes"] for each in found["collectives"]}
        layout = known.setdefault(mesh, {"settings": SMALL + settings, "jax": {}})
        layout["jax"][jax.__version__] = {"flops": found["flops"], "bytes": moved, "memory": found["memory"]}
    write("counts.json", known)


if __name__ == "__main__":
    importlib.import_module("jaxtrain.engine.trainer")  # Only the release has this module.
    os.environ["PYTHONPATH"] = str(Path(os.environ["PYTHONPATH"]).resolve())  # The sweep's trials start elsewhere.
    for part in sys.argv[1:]:
        {"stored": stored, "branch": branch, "interface": interface, "counts": counts}[part]()
