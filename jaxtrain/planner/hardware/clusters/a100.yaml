version: 3
name: a100
source: NVIDIA's data sheet for the A100 SXM 80 GB. Efficiencies are assumed.
gpus_per_node: 8
gpu:
  memory_gib: 79.2
  memory_gbps: 2039
  tflops: {fp32: 156, bf16: 312, fp16: 312}  # Dense; fp32 runs as TF32.
kernels:
  has_grouped_matmul: false
  multiprocessors: 108
  host_gbps: 25  # 80% of PCIe 4.0's 32 GB/s a direction.
network:
  node_gbps: 240  # 80% of NVLink's 300 GB/s a direction.
  cross_gbps: 22.5  # 90% of one 200 Gb/s port per GPU.
