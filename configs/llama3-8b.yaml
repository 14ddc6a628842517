# One node of 8 H100s. Add data.train=YOUR_FILES data.tokenizer=meta-llama/Meta-Llama-3-8B.
mesh: dp=8
model:
  preset: llama3-8b
train:
  tokens: 160e9
  micro_batch: 2
  recompute: selective
  offload: optimizer
optimizer:
  schedule: wsd
parallel:
  zero: 3
