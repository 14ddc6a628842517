"""Steps of MaxText that NVIDIA has timed on H100s, with their settings. All have 2 rows a GPU and no accumulation."""

from typing import NamedTuple

GIB, MIB = 2**30, 2**20
OWN_MODELS = {
    "llama2-7b": "model.preset=llama3-8b model.vocab=32000 model.kv_heads=32 model.mlp=11008",
    "llama2-70b": "model.preset=llama3-70b model.vocab=32000",
    "llama3-70b": "model.preset=llama3-70b",
}


class TimedRun(NamedTuple):
    model: str
    length: int
    precision: str
    gpus: int
    seconds: float
    """A step, as published."""

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision}-{self.gpus}"

    @property
    def shards(self) -> int:
        """Beyond 256 GPUs, the weights are sharded within groups of 128."""
        return self.gpus if self.gpus <= 256 else 128

    @property
    def settings(self) -> dict[str, object]:
        """MaxText's own keys."""
        on_one_node = self.gpus == 8
        return {
            "model_name": self.model,
            "max_target_length": self.length,
            "per_device_batch_size": 2,
            "quantization": "fp8" if self.precision == "fp8" else "",
            "scan_layers": not on_one_node,
            "remat_policy": "minimal_flash" if on_one_node else "save_qkv_proj",
            "attention": "cudnn_flash_te",
            "use_iota_embed": True,
            "logits_dot_in_fp32": False,
            "ici_data_parallelism": self.gpus // self.shards,
            "ici_fsdp_parallelism": self.shards,
        }

    @property
    def own_settings(self) -> list[str]:
        """The same work in jaxtrain's keys. Its planner chooses the layout."""
        work = f"data.seq_len={self.length} train.global_batch={2 * self.gpus} train.precision={self.precision}"
        return f"{OWN_MODELS[self.model]} {work} data.packing=false".split()

    @property
    def xla_flags(self) -> dict[str, object]:
        """Under the names that XLA has for them now."""
        gathers, reductions = 2 * GIB, (64 if self.precision == "fp8" else 32) * MIB // (1 + (self.gpus > 256))
        if self.gpus == 8:
            gathers, reductions = GIB, 128 * MIB
        pipelined = {f"xla_gpu_pipeline_{kind}": "ON" for kind in ("all_gather", "reduce_scatter", "all_reduce")}
        return {name: f"COLLECTIVE_PIPELINING_MODE_{mode}" for name, mode in pipelined.items()} | {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_enable_triton_gemm": False,
            "xla_gpu_enable_while_loop_double_buffering": True,
            "xla_gpu_all_reduce_combine_threshold_bytes": gathers,
            "xla_gpu_all_gather_combine_threshold_bytes": gathers,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": reductions,
            "xla_gpu_enable_all_gather_combine_by_dim": False,
            "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
            "xla_disable_hlo_passes": "rematerialization",
        }


def _on_several_sizes(precision: str, *seconds: float) -> list[TimedRun]:
    return [TimedRun("llama2-70b", 4096, precision, *it) for it in zip((64, 128, 256, 1024), seconds, strict=True)]


# The first is from NVIDIA/JAX-Toolbox, and the others from NVIDIA/dgxc-benchmarking.
RUNS = [
    TimedRun("llama2-7b", 4096, "bf16", 8, 0.721),
    *_on_several_sizes("bf16", 6.999, 7.072, 7.153, 7.084),
    *_on_several_sizes("fp8", 4.324, 4.556, 4.959, 5.062),
    TimedRun("llama3-70b", 8192, "bf16", 128, 15.563),
    TimedRun("llama3-70b", 8192, "fp8", 128, 9.074),
]
