version: 2
name: given
source: Based on h100.
gpus_per_node: 4
gpu:
  memory_gib: 79.1
  usable_memory: 0.92
  memory_gbps: 3350.0
  tflops:
    fp32: 494.5
    bf16: 989.0
    fp16: 989.0
    fp8: 1979.0
network:
  node_gbps: 360.0
  cross_gbps: 45.0
  node_latency_us: 3.0
  cross_latency_us: 15.0
  stall_us: 0.0
efficiency:
  matmul: 0.7
  attention: 0.45
  memory: 0.75
  overlap: 0.8
kernels:
  matmul_tflops: 600.0
  kernel_us: 4.0
memory_scale: 1.0
