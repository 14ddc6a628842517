"""The planner beside the compiled step, mostly where the compiler does what a traced layer does not show."""

import pytest

from benchmarks.seeded_layouts import DEEPSEEK_LITE, GLM_AIR
from jaxtrain import planner
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.gpu_target import compile_for

# The mesh, preset, sequence length, batch, micro-batch, recomputation and ZeRO stage; then any other settings.
LAYOUTS = {
    "ZeRO-3 on one node": "dp=8 llama3-8b 8192 128 1 selective 3",
    "a pipeline that defers": "dp=2,tp=2,pp=4 llama3-8b 8192 128 1 none 1 parallel.schedule=zero_bubble",
    "four chunks": "dp=4,tp=4,pp=4 llama3-70b 8192 256 1 selective 1 parallel.schedule=interleaved parallel.chunks=4",
    "four axes": "dp=2,tp=2,cp=2,pp=8 llama3-70b 8192 256 1 selective 2 parallel.schedule=interleaved",
    "the largest model": "dp=256,tp=2 llama3-405b 8192 2048 2 full 3",
    "the head's gradient at the peak": (
        "dp=64 llama3-70b 8192 512 1 selective 3 train.precision=fp8 train.recompute_layers=20 train.offload=both"
    ),
    "an exchange across nodes": "dp=32,pp=2,ep=16 qwen3-30b-a3b 8192 32768 8 full 2",
    "the same with the grouped kernel": "dp=2,cp=4,ep=8 qwen3-30b-a3b 65536 64 1 full 2",
    "a loss of one chunk": "dp=64,tp=2 gemma3-27b 4096 512 1 none 3",
    "experts' gradients made in turn": (
        "dp=64,cp=2,pp=4 mixtral-8x7b 4096 4096 8 full 2 parallel.schedule=interleaved parallel.context=all_gather"
    ),
    "frozen weights that are transposed": (
        "dp=4,tp=2,cp=2 mixtral-8x7b 4096 256 8 selective 3 lora.rank=16 parallel.context=ulysses"
    ),
    "FP8 in the loop over blocks": "dp=4,tp=8 qwen3-30b-a3b 4096 128 8 full 3 train.precision=fp8",
    "an exchange across nodes beside tp": "dp=8,tp=4,ep=16 gpt-oss-20b 8192 1024 4 selective 3",
    "a single micro-batch": "dp=256,cp=2 llama3-8b 4096 2048 8 full 1",
    "the same with a loss of one chunk": "dp=32,tp=2,cp=8 llama3-405b 65536 32 1 full 3",
    "two matrices in the loop over blocks": "dp=256,tp=4 gpt-oss-120b 4096 2048 4 full 1 lora.rank=16",
    "one rank of the exchange in a node": (
        f"dp=4,tp=8,ep=16 tiny-glm 4096 256 4 selective 2 train.precision=fp8 {GLM_AIR}"
    ),
    "frozen experts in a pipeline": (
        f"tp=2,cp=2,pp=4,ep=16 tiny-deepseek 4096 1024 4 none 3 train.precision=bf16 lora.rank=16 {DEEPSEEK_LITE} "
        "parallel.schedule=interleaved parallel.context=ulysses"
    ),
    "gradients that ZeRO pads": "dp=256 gpt-oss-120b 8192 256 1 full 3",
    "frozen experts that save no rows": (
        f"dp=4,tp=8,pp=8 tiny-glm 4096 1024 8 none 3 train.precision=bf16 lora.rank=16 {GLM_AIR} "
        "parallel.schedule=interleaved"
    ),
}
KEYS = "model.preset", "data.seq_len", "train.global_batch", "train.micro_batch", "train.recompute", "parallel.zero"


@pytest.mark.sampled(every=len(LAYOUTS))
@pytest.mark.parametrize("run", LAYOUTS.values(), ids=LAYOUTS)
def test_the_planner_knows_of(run):
    mesh, *words = run.split()
    settings = [f"{key}={value}" for key, value in zip(KEYS, words, strict=False)]
    config = resolve(load_config(*settings, *words[len(KEYS) :], mesh=mesh))
    predicted, compiled = planner.predict(config), compile_for(config, "h100")
    assert predicted.peak_bytes == pytest.approx(compiled.total_bytes, rel=0.1)
    assert predicted.step_time_s == pytest.approx(compiled.estimate.step_time_s, rel=0.25)
    assert compiled.fits or not predicted.fits
