# 16 H100s. Add data.train=YOUR_FILES data.tokenizer=Qwen/Qwen3.5-35B-A3B.
mesh: dp=16
model:
  preset: qwen3.5-35b-a3b
train:
  tokens: 1e12
  micro_batch: 16
  recompute: full
parallel:
  zero: 3
