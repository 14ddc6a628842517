# Rows of a million tokens, with ring attention, on 64 H100s.
# Not the planner's pick: that is ulysses on dp=2,cp=32, which is 4% faster but at the limit that the heads set.
# Add data.train=YOUR_FILES data.tokenizer=meta-llama/Meta-Llama-3-8B.
mesh: tp=4,cp=16
model:
  preset: llama3-8b
  rope_scaling: {type: llama3, factor: 128}
data:
  seq_len: 1048576
train:
  steps: 1000
  global_batch: 4
  micro_batch: 1
  recompute: selective
optimizer:
  lr: 2e-5
parallel:
  zero: 1
