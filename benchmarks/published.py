"""The best speeds that others have published for H100s, each with its batch. docs/performance.md names the sources."""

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
