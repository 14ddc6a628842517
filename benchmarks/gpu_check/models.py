"""The settings of the models that are trained, each with a tiny form for a rehearsal."""

from typing import NamedTuple

from benchmarks.gpu_check.job import Context

# With no warm-up, a usual learning rate makes the first losses too erratic to compare.
COMMON = (
    "data.train=python-source data.tokenizer=bytes train.precision=bf16 "
    "optimizer.lr=1e-5 optimizer.schedule=constant optimizer.warmup_steps=0"
)
TINY = (
    "model.layers=2 model.hidden=32 model.heads=4 model.kv_heads=2 model.head_dim=8 model.mlp=32 model.vocab=257 "
    "data.seq_len=32 train.global_batch=8"
)


class Model(NamedTuple):
    settings: str
    when_tiny: str = ""

    def of(self, context: Context) -> str:
        return context.size(self.settings, f"{self.settings} {TINY} {self.when_tiny}")


# As in a long run. Eight steps would not repay the compiling, and so would keep the loop.
UNROLLED = "train.global_batch=32 train.unroll=true"
DENSE = Model(f"model.preset=llama3-1b {UNROLLED}")
EXPERTS = Model(
    f"model.preset=qwen3-30b-a3b model.layers=4 model.experts=32 model.vocab=32768 {UNROLLED}",
    "model.experts=4 model.top_k=2",
)
LORA = Model(f"model.preset=llama3-8b lora.rank=16 data.seq_len=4096 {UNROLLED}", "lora.rank=2")
HYBRID = Model(
    "model.preset=qwen3.5-9b model.layers=8 model.vocab=32768 train.global_batch=32",
    "model.attention_layers=[1] model.linear_key_dim=8 model.linear_value_dim=8",
)
# A kernel's workspace follows the layer's sizes, and not the number of layers.
LAYERS_OF_8B = Model(
    "model.preset=llama3-8b model.layers=4 model.vocab=32768 data.seq_len=8192 train.global_batch=4 train.micro_batch=2"
)
