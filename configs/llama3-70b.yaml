# 64 H100s. Add data.train=YOUR_FILES data.tokenizer=meta-llama/Meta-Llama-3-70B.
mesh: dp=64
model:
  preset: llama3-70b
train:
  tokens: 1.4e12
  micro_batch: 1
  recompute: selective
  recompute_layers: 30
  offload: both
parallel:
  zero: 3
