"""The best speeds that others have published for H100s, each with its batch. docs/performance.md names the sources."""

from collections.abc import Mapping
from typing import NamedTuple


class Published(NamedTuple):
    settings: str
    gpus: int
    tokens_per_s: int
    """For one GPU."""


def _run(preset: str, precision: str, length: int, batch: int, more: str = "") -> str:
    return f"model.preset={preset} train.precision={precision} data.seq_len={length} train.global_batch={batch} {more}"


PUBLISHED = {
    "8b-fp8": Published(_run("llama3-8b", "fp8", 8192, 128), 8, 14_451),
    "8b-lora": Published(_run("llama3-8b", "bf16", 4096, 32, "lora.rank=16"), 1, 12_473),
    "70b-128": Published(_run("llama3-70b", "bf16", 8192, 256), 128, 1_052),
    "70b-fp8-128": Published(_run("llama3-70b", "fp8", 8192, 256), 128, 1_806),
    "70b-fp8-64": Published(_run("llama3-70b", "fp8", 8192, 256), 64, 1_664),
    "405b-fp8": Published(_run("llama3-405b", "fp8", 8192, 1536), 1024, 328),
    "qwen3-30b": Published(_run("qwen3-30b-a3b", "bf16", 4096, 1024), 16, 13_011),
    "gpt-oss": Published(_run("gpt-oss-20b", "bf16", 4096, 256), 8, 13_058),
    "deepseek": Published(_run("deepseek-v3", "bf16", 4096, 512), 256, 1_002),
}


class Case(NamedTuple):
    """A run on a published batch, with a target a little above the best published speed."""

    settings: str
    gpus: int
    target: int
    axes: Mapping[str, int] = {}
    """Those that are held. The planner picks the rest."""


MODEL_PARALLEL = {
    "8b-fp8": Case(PUBLISHED["8b-fp8"].settings, 8, 16_000),
    "70b-fp8": Case(PUBLISHED["70b-fp8-128"].settings, 128, 2_000),
    "70b-tp": Case(PUBLISHED["70b-128"].settings, 64, 1_150, {"dp": 8, "tp": 8}),
    "70b-fp8-pp": Case(PUBLISHED["70b-fp8-64"].settings, 64, 1_750, {"dp": 2, "tp": 4, "pp": 8}),
    "405b-fp8": Case(PUBLISHED["405b-fp8"].settings, 1024, 345, {"dp": 8, "tp": 8, "cp": 2, "pp": 8}),
    "qwen3-30b": Case(PUBLISHED["qwen3-30b"].settings, 16, 15_600),
    "deepseek": Case(PUBLISHED["deepseek"].settings, 256, 1_100),
    "deepseek-fp8": Case(_run("deepseek-v3", "fp8", 4096, 8192, "parallel.schedule=dualpipe_v"), 1024, 1_500),
}
