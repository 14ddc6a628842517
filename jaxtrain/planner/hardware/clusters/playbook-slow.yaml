version: 3
name: playbook-slow
source: Fitted to runs of nanotron on 8 to 512 H100s from the Ultra-Scale Playbook (Tazi, Mom, Zhao, Nguyen, Mekkouri, von
  Werra and Wolf; Hugging Face, 2025), with the network in its slow state.
gpus_per_node: 8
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
  node_gbps: 398.7
  cross_gbps: 32.27
  node_latency_us: 3.0
  cross_latency_us: 47.2
  stall_us: 277.2
efficiency:
  matmul: 0.6378
  attention: 0.45
  memory: 0.75
  overlap: 0.8
memory_scale: 1.0
nanotron:
  layer_launch_ms: 1.559
  tp_launch_ms: 2.685
  layer_traffic: 439.1
  loss_traffic: 47.38
  optimizer_traffic: 136.9
  bubble: 0.6423
  exposed_all_reduce: 0.5612
  bucket_stalls: 0.3636
  broadcast_us: 7.256
  rank_sync_us: 139.0
  activation_bytes: 28.54
  logit_bytes: 10.92
  bucket_bytes: 0.7717
  gathered_bytes: 3.675
  workspace_gib: 0.2599
  usable_memory: 0.9
  cache_limit: 0.8101
  flush_s: 5.068
