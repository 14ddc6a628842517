"""Layouts in which the compiler does what a traced layer does not show."""

import pytest

from benchmarks.seeded_layouts import DEEPSEEK_LITE, GLM_AIR
from jaxtrain import planner
from jaxtrain.config import load_config

# The mesh, preset, sequence length, batch, micro-batch, recomputation and ZeRO stage; then any other settings.
# Beside them, the GiB and the estimated seconds of the step compiled for H100s with JAX 0.12.1.
COMPILED = {
    "an exchange across nodes": ("dp=32,pp=2,ep=16 qwen3-30b-a3b 8192 32768 8 full 2", 43.2, 72.3),
    "the same with the grouped kernel": ("dp=2,cp=4,ep=8 qwen3-30b-a3b 65536 64 1 full 2", 24.4, 28.9),
    "a loss of one chunk": ("dp=64,tp=2 gemma3-27b 4096 512 1 none 3", 35.0, 7.32),
    "experts' gradients made in turn": (
        "dp=64,cp=2,pp=4 mixtral-8x7b 4096 4096 8 full 2 parallel.schedule=interleaved parallel.context=all_gather",
        37.5,
        9.82,
    ),
    "frozen weights that are transposed": (
        "dp=4,tp=2,cp=2 mixtral-8x7b 4096 256 8 selective 3 lora.rank=16 parallel.context=ulysses",
        55.3,
        10.9,
    ),
    "FP8 in the loop over blocks": ("dp=4,tp=8 qwen3-30b-a3b 4096 128 8 full 3 train.precision=fp8", 20.7, 52.8),
    "an exchange across nodes beside tp": ("dp=8,tp=4,ep=16 gpt-oss-20b 8192 1024 4 selective 3", 33.1, 4.00),
    "a single micro-batch": ("dp=256,cp=2 llama3-8b 4096 2048 8 full 1", 23.4, 1.73),
    "the same with a loss of one chunk": ("dp=32,tp=2,cp=8 llama3-405b 65536 32 1 full 3", 40.5, 31.2),
    "two matrices in the loop over blocks": ("dp=256,tp=4 gpt-oss-120b 4096 2048 4 full 1 lora.rank=16", 58.7, 12.0),
    "one rank of the exchange in a node": (
        f"dp=4,tp=8,ep=16 tiny-glm 4096 256 4 selective 2 train.precision=fp8 {GLM_AIR}",
        30.2,
        4.91,
    ),
    "frozen experts in a pipeline": (
        f"tp=2,cp=2,pp=4,ep=16 tiny-deepseek 4096 1024 4 none 3 train.precision=bf16 lora.rank=16 {DEEPSEEK_LITE} "
        "parallel.schedule=interleaved parallel.context=ulysses",
        28.2,
        2.99,
    ),
    "gradients that ZeRO pads": ("dp=256 gpt-oss-120b 8192 256 1 full 3", 44.6, 3.75),
    "frozen experts that save no rows": (
        f"dp=4,tp=8,pp=8 tiny-glm 4096 1024 8 none 3 train.precision=bf16 lora.rank=16 {GLM_AIR} "
        "parallel.schedule=interleaved",
        64.3,
        37.3,
    ),
}
KEYS = "model.preset", "data.seq_len", "train.global_batch", "train.micro_batch", "train.recompute", "parallel.zero"


@pytest.mark.parametrize(("run", "gib", "seconds"), COMPILED.values(), ids=COMPILED)
def test_the_planner_knows_of(run, gib, seconds):
    mesh, *words = run.split()
    settings = [f"{key}={value}" for key, value in zip(KEYS, words, strict=False)]
    predicted = planner.predict(load_config(*settings, *words[len(KEYS) :], mesh=mesh))
    assert predicted.peak_gib == pytest.approx(gib, rel=0.1)
    assert predicted.step_time_s == pytest.approx(seconds, rel=0.25)


def test_a_layout_that_the_compiler_finds_just_too_large_is_not_said_to_fit():
    """It needs 73.05 GiB of 72.8, most of them while the head's gradient is made."""
    settings = "model.preset=llama3-70b train.precision=fp8 train.micro_batch=1 parallel.zero=3"
    memory = "train.recompute=selective train.recompute_layers=20 train.offload=both"
    assert not planner.predict(load_config(*settings.split(), *memory.split(), mesh="dp=64")).fits
