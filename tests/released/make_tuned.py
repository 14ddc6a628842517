"""Writes `tuned/` and `tuned.json` with the release at commit 443e65a. They never need writing again.

git worktree add ../released 443e65a
PYTHONPATH=../released python tests/released/make_tuned.py
"""

import contextlib
import json
import runpy
import shutil
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
runpy.run_path(str(HERE.parent / "conftest.py"))  # The tests' devices and flags.

COMMON = (
    "model.init_from=base data.train=chats.jsonl data.seq_len=24 train.global_batch=2 optimizer.schedule=constant "
    "optimizer.warmup_steps=0 checkpoint.keep=1 "
)
RUNS = {"lora": COMMON + "lora.rank=2 lora.targets=* optimizer.lr=0.03", "full": COMMON + "optimizer.lr=1e-6"}
SAVED_STEP, LAST_STEP = 2, 5
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}{{ 'a' if add_generation_prompt }}"


def write_base(folder):
    """A base model with experts, whose <|end|> has never trained."""
    import tokenizers
    import torch
    import transformers

    from jaxtrain.data import load_tokenizer

    torch.manual_seed(0)
    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"num_key_value_heads": 1, "num_local_experts": 4, "vocab_size": 258, "initializer_range": 0.5}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**shape, eos_token_id=256))
    model.lm_head.weight.data[257] = 0
    model.to(torch.bfloat16).save_pretrained(folder)
    load_tokenizer("bytes", TEMPLATE).save(folder)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(f"{folder}/tokenizer.json", pretty=False)
    Path(folder, "tokenizer.model").write_text("A stand-in.\n")


def main():
    from jaxtrain.checkpoints.manifest import encode_manifest
    from jaxtrain.config import load_config
    from jaxtrain.engine.loop import train
    from jaxtrain.monitoring.summary import default_folder

    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        write_base("base")
        chats = (
            [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n * n}"}] for n in range(12)
        )
        Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
        runs = {}
        for name, settings in RUNS.items():
            train(config := load_config(*settings.split(), f"train.steps={SAVED_STEP}"), name, quiet=True)
            shutil.copytree(name, "resumed")
            train(load_config(*settings.split(), f"train.steps={LAST_STEP}"), "resumed", quiet=True)
            rows = [json.loads(line) for line in Path("resumed/metrics.jsonl").read_text().splitlines()]
            anywhere = config.replace(model={"init_from": "base"}, data={"train": "synthetic"})
            runs[name] = {key: [row[key] for row in rows] for key in ("loss", "grad_norm")}
            runs[name] |= {"settings": settings, "default_folder": default_folder(anywhere, "data").name}
            shutil.rmtree("resumed")
        (HERE / "tuned.json").write_text(json.dumps(runs, indent=1) + "\n")
        for path in (*Path().glob("*/config.yaml"), *Path().rglob("manifest.json")):
            content = path.read_text().replace(f"{root}/", "").encode()
            if path.suffix == ".json":
                content = encode_manifest({key: it for key, it in json.loads(content).items() if key != "crc32"})
            path.write_bytes(content)
        shutil.rmtree(HERE / "tuned", ignore_errors=True)
        shutil.copytree(root, HERE / "tuned", ignore=shutil.ignore_patterns("*.lock", ".lock", "tensorboard"))


if __name__ == "__main__":
    main()
