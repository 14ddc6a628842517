# 8 H100s. Add data.train=YOUR_FILES data.tokenizer=Qwen/Qwen3.5-9B.
mesh: dp=4,pp=2
model:
  preset: qwen3.5-9b
train:
  tokens: 1e12
  micro_batch: 2
  recompute: selective
parallel:
  zero: 1
  schedule: interleaved
  chunks: 4
