version: 3
name: b300
source: NVIDIA's data sheet for the HGX B300. Efficiencies are assumed.
gpus_per_node: 8
gpu:
  compute_capability: 10.3
  memory_gib: 267.7
  memory_gbps: 7700
  tflops: {fp32: 1125, bf16: 2250, fp16: 2250, fp8: 4500}  # Dense; fp32 runs as TF32.
kernels:
  has_grouped_matmul: false
  multiprocessors: 148
network:
  node_gbps: 720  # 80% of NVLink's 900 GB/s a direction.
  cross_gbps: 90  # 90% of one 800 Gb/s port per GPU.
