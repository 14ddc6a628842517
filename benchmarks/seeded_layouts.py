"""Seeded random layouts of full-size models of every family, of the kind that someone might run."""

import itertools
import math
import random
from collections.abc import Iterator

from jaxtrain import planner, schedules
from jaxtrain.config import Config, load_config, resolve
from jaxtrain.errors import InputError

SIZES = "layers", "hidden", "heads", "kv_heads", "mlp", "vocab"
GPUS = 8, 16, 32, 64, 128, 256, 512, 1024
# Below this, the compiler's fixed costs would be all that is compared.
LEAST_GIB = 20


def _sized(family: str, sizes: tuple[int, ...], **more: int) -> str:
    keys = dict(zip(SIZES, sizes, strict=True)) | more
    return " ".join([f"model.preset=tiny-{family}", *(f"model.{key}={value}" for key, value in keys.items())])


# The families with no large preset get about the sizes of OLMo 2 13B, Qwen1.5-MoE, GLM-4.5-Air and DeepSeek-V2-Lite.
GLM_AIR = _sized("glm", (46, 4096, 96, 8, 1408, 151552), head_dim=128, experts=128, top_k=8, dense_mlp=10944)
DEEPSEEK_LITE = (
    _sized("deepseek", (27, 2048, 16, 16, 1408, 102400), head_dim=192, rope_dim=64, value_dim=128, q_latent=1536)
    + " model.kv_latent=512 model.experts=64 model.top_k=6 model.dense_mlp=10944"
)
MODELS = (
    "model.preset=llama3-8b",
    "model.preset=qwen3-30b-a3b",
    "model.preset=gemma3-27b",
    "model.preset=gpt-oss-20b",
    "model.preset=llama3-70b",
    GLM_AIR,
    _sized("olmo", (40, 5120, 40, 40, 13824, 100352)),
    "model.preset=mixtral-8x7b",
    "model.preset=llama3-1b",
    _sized("qwen2-moe", (24, 2048, 16, 16, 1408, 151936), experts=64, top_k=4, gated_mlp=5632),
    DEEPSEEK_LITE,
    "model.preset=llama3-405b",
    "model.preset=gpt-oss-120b",
)
KINDS = {
    "plain": "train.precision=bf16 data.seq_len=4096",
    "long": "train.precision=bf16 data.seq_len=65536",
    "fp8": "train.precision=fp8 data.seq_len=4096",
    "plain 8k": "train.precision=bf16 data.seq_len=8192",
    "lora": "train.precision=bf16 data.seq_len=4096 lora.rank=16",
}


def config_of(arguments: str) -> Config:
    """`arguments` is a mesh, and then settings."""
    mesh, *settings = arguments.split()
    return resolve(load_config(*settings, mesh=mesh))


def seeded_layouts(seed: int) -> Iterator[tuple[str, str]]:
    """The kind of run, and its arguments. The models and kinds take turns; the planner says that each layout fits."""
    for index in itertools.count():
        model, kind = MODELS[index % len(MODELS)], list(KINDS)[(index + seed) % len(KINDS)]
        rng, run = random.Random(f"{seed}/{index}"), f"{model} {KINDS[kind]}"
        base = load_config(*run.split())
        while not _is_plausible(arguments := _draw(rng, base, run)):
            pass
        yield kind, arguments


def _is_plausible(arguments: str) -> bool:
    try:
        config = config_of(arguments)
    except InputError:
        return False
    predicted = planner.predict(config)
    return predicted.fits and predicted.peak_gib >= LEAST_GIB


def _draw(rng: random.Random, base: Config, run: str) -> str:
    pick, is_long = rng.choice, base.data.seq_len > 8192
    axes = {"tp": pick([1, 1, 1, 2, 4, 8]), "cp": pick([2, 4, 8, 16] if is_long else [1] * 7 + [2])}
    axes |= {"pp": pick([1, 1, 1, 2, 4, 8]), "ep": pick([1, 1, 4, 8, 16]) if base.model.experts else 1}
    dp = pick([gpus for gpus in GPUS if gpus >= min(math.prod(axes.values()), GPUS[-1])]) // math.prod(axes.values())
    size, count = 1 if is_long else pick([1, 2, 4, 8]), pick([2, 4, 8] if axes["pp"] > 1 else [1, 2, 4, 8]) * axes["pp"]
    settings = {
        "train.global_batch": dp * axes["ep"] * size * count,
        "train.micro_batch": size,
        "train.recompute": pick(["none", "selective", "full"]),
        "parallel.zero": pick([1, 2, 3, 3]),
    }
    if axes["pp"] > 1:
        settings["parallel.schedule"] = pick(schedules.NAMES)
    if axes["cp"] > 1:
        settings["parallel.context"] = pick(["ring", "ring", "all_gather", "ulysses"])
    mesh = ",".join(f"{axis}={ranks}" for axis, ranks in ({"dp": dp} | axes).items() if ranks != 1)
    return " ".join([mesh, run, *(f"{key}={value}" for key, value in settings.items())])
