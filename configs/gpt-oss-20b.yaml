# One node of 8 H100s. Add data.train=YOUR_FILES data.tokenizer=openai/gpt-oss-20b.
mesh: dp=8
model:
  preset: gpt-oss-20b
train:
  tokens: 1e10
  micro_batch: 8
  recompute: experts
  recompute_layers: 3
parallel:
  zero: 3
