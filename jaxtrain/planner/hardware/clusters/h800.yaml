version: 3
name: h800
source: NVIDIA's data sheet for the H800 SXM. Efficiencies are assumed.
gpus_per_node: 8
gpu:
  memory_gib: 79.1
  memory_gbps: 3350
  tflops: {fp32: 494.5, bf16: 989, fp16: 989, fp8: 1979}  # Dense; fp32 runs as TF32.
network:
  node_gbps: 160  # 80% of NVLink's 200 GB/s a direction, and what DeepSeek-V3's report gives.
  cross_gbps: 45  # 90% of one 400 Gb/s port per GPU.
