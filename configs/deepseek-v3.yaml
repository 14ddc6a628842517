# 1,024 H100s, in FP8. For DualPipe, as in the published run:
#   jaxtrain plan model.preset=deepseek-v3 train.precision=fp8 parallel.schedule=dualpipe_v --mesh pp=4 --gpus 1024
# Add data.train=YOUR_FILES data.tokenizer=deepseek-ai/DeepSeek-V3.
mesh: dp=64,cp=2,ep=8
model:
  preset: deepseek-v3
train:
  tokens: 14.8e12
  precision: fp8
  micro_batch: 15
  recompute: full
  offload: both
parallel:
  zero: 3
  zero_group: 16
  context: ulysses
  tp_overlap: true
