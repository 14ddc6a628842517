# 64 H100s. Add data.train=YOUR_FILES data.tokenizer=Qwen/Qwen3-Next-80B-A3B-Instruct.
mesh: dp=64
model:
  preset: qwen3-next-80b
train:
  tokens: 1e12
  micro_batch: 16
  recompute: full
parallel:
  zero: 3
