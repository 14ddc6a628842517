"""Writes `later/` and `later.json` with the release at commit 443e65a. They never need writing again.

git worktree add ../released 443e65a
PYTHONPATH=../released python tests/released/make_later.py
"""

import contextlib
import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "conftest.py"))  # The tests' devices and flags.

COMMON = (
    "data.seq_len=16 train.global_batch=2 optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.lr=0.03 "
    "checkpoint.keep=1 "
)
SHAPE = "model.hidden=4 model.heads=2 model.kv_heads=1 model.mlp=4 model.init_std=0.5 model.tied=true "
DENSE = COMMON + SHAPE + "model.layers=2 "
# That release made a group of each run of layers: dense, layers, dense_2 and layers_2.
INTERLEAVED = (
    f"{COMMON}{SHAPE}model.family=qwen2-moe model.layers=5 model.mlp_only_layers=[0,3] model.experts=3 "
    "model.dense_mlp=2 model.gated_mlp=2 model.qkv_bias=false data.train=store "
)
RUNS = {
    "dense": DENSE + "data.train=store train.spike_guard=100",
    "dpo": DENSE + "data.train=pairs.jsonl train.objective=dpo",
    "interleaved": INTERLEAVED + "model.balance_bias_rate=0.2 train.freeze=attention,gated",
    "interleaved_lora": COMMON + "model.init_from=base data.train=store data.tokenizer=bytes lora.rank=1 "
    "lora.targets=v_proj,down_proj",
    "first_runs_only": INTERLEAVED + "lora.rank=1 lora.targets=layers.attention.v,dense.mlp.up",
}
SAVED_STEP, LAST_STEP = 2, 5
SWEEP = """\
version: 1
base: {model: {layers: 1, hidden: 4, heads: 2, mlp: 4, kv_heads: 1}, data: {train: synthetic, seq_len: 8}}
gpus: 1
runs:
  - {name: only, mesh: dp=1, train.steps: 2, checkpoint.every: 0}
"""
PROFILE = "base: h100\ngpus_per_node: 4\nkernels: {matmul_tflops: 600, kernel_us: 4}\n"


def write_base(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    widths = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    shape = {"hidden_size": 4, "num_hidden_layers": 5, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"num_experts": 2, "num_experts_per_tok": 1, "mlp_only_layers": [0, 3], "qkv_bias": False}
    shape |= {"vocab_size": 257, "tie_word_embeddings": True, "initializer_range": 0.5} | dict.fromkeys(widths, 2)
    transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**shape)).save_pretrained(folder)


def write_data():
    from jaxtrain.data import prepare

    pairs = [{"prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": f"{n}{n}"} for n in range(9)]
    texts = [{"text": f"{n} times {n} is {n * n}"} for n in range(16)]
    for name, rows in (("pairs.jsonl", pairs), ("text.jsonl", texts)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    prepare(["text.jsonl"], "store")


def write_run(name, settings):
    from jaxtrain.config import load_config
    from jaxtrain.engine.loop import train
    from jaxtrain.generate import generate
    from jaxtrain.monitoring.summary import default_folder

    train(config := load_config(*settings.split(), f"train.steps={SAVED_STEP}"), name, quiet=True)
    shutil.copytree(name, "resumed")
    train(load_config(*settings.split(), f"train.steps={LAST_STEP}"), "resumed", quiet=True)
    rows = [json.loads(line) for line in Path("resumed/metrics.jsonl").read_text().splitlines()]
    shutil.rmtree("resumed")
    anywhere = config.replace(model={"init_from": config.model.init_from and "base"}, data={"train": "synthetic"})
    return {key: [row[key] for row in rows] for key in ("loss", "grad_norm")} | {
        "settings": settings,
        "default_folder": default_folder(anywhere, "data").name,
        "greedy_ids": generate(name, "3 times", temperature=0, max_tokens=6)["ids"],
    }


def make_paths_relative(root):
    from jaxtrain.checkpoints.manifest import encode_manifest
    from jaxtrain.data.store.token_store import _checksum

    for path in Path().rglob("*"):
        if path.is_file() and root.encode() in (content := path.read_bytes()):
            content = content.replace(f"{root}/".encode(), b"")
            if path.name in ("manifest.json", "store.json"):
                fields = {key: it for key, it in json.loads(content).items() if key != "crc32"}
                of_store = json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode()
                content = of_store if path.name == "store.json" else encode_manifest(fields)
            path.write_bytes(content)


def main():
    from jaxtrain import planner
    from jaxtrain.experiments import sweep

    os.environ["PYTHONPATH"] = str(Path(os.environ["PYTHONPATH"]).resolve())  # The sweep's trial starts elsewhere.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        write_base("base")
        write_data()
        runs = {name: write_run(name, settings) for name, settings in RUNS.items()}
        (HERE / "later.json").write_text(json.dumps(runs, indent=1) + "\n")
        Path("given.yaml").write_text(PROFILE)
        planner.save_cluster(planner.load_cluster("given.yaml"), "profile.yaml")
        Path("sweep.yaml").write_text(SWEEP)
        sweep("sweep.yaml", "sweep", platform="cpu")
        make_paths_relative(root)
        shutil.rmtree(HERE / "later", ignore_errors=True)
        unneeded = shutil.ignore_patterns("*.lock", "tensorboard", "log.txt", "given.yaml")
        shutil.copytree(root, HERE / "later", ignore=unneeded)


if __name__ == "__main__":
    main()
