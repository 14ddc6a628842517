# 16 H100s. Add data.train=YOUR_FILES data.tokenizer=nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.
mesh: dp=16
model:
  preset: nemotron3-nano
train:
  tokens: 1e12
  micro_batch: 8
  recompute: experts
  offload: activations
parallel:
  zero: 3
