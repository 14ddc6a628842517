# 64 H100s. Add data.train=YOUR_FILES data.tokenizer=google/gemma-3-27b-pt.
# Not the planner's pick: its groups of 32 gain under 1%, and leave no memory to spare.
mesh: dp=64
model:
  preset: gemma3-27b
train:
  tokens: 1e11
  micro_batch: 1
  recompute: selective
  offload: activations
parallel:
  zero: 3
