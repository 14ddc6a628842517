version: 3
name: gb200
source: NVIDIA's data sheet for the GB200 NVL72. Efficiencies are assumed; its multiprocessors and ports are unconfirmed.
gpus_per_node: 72  # NVLink joins the whole rack.
gpu:
  compute_capability: 10.0
  memory_gib: 184.0
  memory_gbps: 8000
  tflops: {fp32: 1250, bf16: 2500, fp16: 2500, fp8: 5000}  # Dense; fp32 runs as TF32.
kernels:
  has_grouped_matmul: false
  multiprocessors: 148
  host_gbps: 180  # 80% of NVLink-C2C's 450 GB/s a direction, which two GPUs share.
network:
  node_gbps: 720  # 80% of NVLink's 900 GB/s a direction.
  cross_gbps: 45  # 90% of one 400 Gb/s port per GPU.
