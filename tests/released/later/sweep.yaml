version: 1
base: {model: {layers: 1, hidden: 4, heads: 2, mlp: 4, kv_heads: 1}, data: {train: synthetic, seq_len: 8}}
gpus: 1
runs:
  - {name: only, mesh: dp=1, train.steps: 2, checkpoint.every: 0}
