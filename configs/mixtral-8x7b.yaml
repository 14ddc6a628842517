# 64 H100s. Add data.train=YOUR_FILES data.tokenizer=mistralai/Mixtral-8x7B-v0.1.
mesh: dp=64
model:
  preset: mixtral-8x7b
  router_z_loss: 1e-3
train:
  tokens: 1e12
  micro_batch: 8
  recompute: experts
parallel:
  zero: 3
