# 1,024 H100s. Add data.train=YOUR_FILES data.tokenizer=meta-llama/Llama-3.1-405B.
# Not the planner's pick: its groups of 256 are a little faster, and just too large with train.deterministic.
mesh: dp=1024
model:
  preset: llama3-405b
train:
  tokens: 15e12
  micro_batch: 2
  recompute: full
  offload: activations
parallel:
  zero: 3
  zero_group: 512
