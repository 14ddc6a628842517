version: 3
name: gh200
source: NVIDIA's figures for the GH200 with 96 GB. Efficiencies are assumed; its peaks and links are unconfirmed.
gpus_per_node: 4
gpu:
  memory_gib: 95.0
  memory_gbps: 4000
  tflops: {fp32: 494.5, bf16: 989, fp16: 989, fp8: 1979}  # The H100's. Dense; fp32 runs as TF32.
kernels:
  host_gbps: 360  # 80% of NVLink-C2C's 450 GB/s a direction.
network:
  node_gbps: 352  # The largest gather among 8 H100s in XLA's table, of NVLink's 450 GB/s a direction.
  cross_gbps: 22.5  # 90% of one 200 Gb/s port per GPU.
