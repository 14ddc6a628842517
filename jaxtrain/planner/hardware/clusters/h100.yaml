version: 3
name: h100
source: NVIDIA's data sheet for the H100 SXM. Most kernels' rates were measured on one, and the network's are assumed.
gpus_per_node: 8
gpu:
  memory_gib: 79.1
  memory_gbps: 3350
  tflops: {fp32: 494.5, bf16: 989, fp16: 989, fp8: 1979}  # Dense; fp32 runs as TF32.
network:
  node_gbps: 352  # The largest gather among 8 H100s in XLA's table, of NVLink's 450 GB/s a direction.
  cross_gbps: 45  # 90% of one 400 Gb/s port per GPU.
