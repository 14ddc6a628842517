# A scaling ladder that is small enough for a CPU. Notebook 6 runs it.
base:
  model: {layers: 2, mup_base_hidden: 32}
  data: {seq_len: 64, holdout: 0.005}
  train: {global_batch: 8}
  checkpoint: {every: 0}
runs:
  - {name: small, model: {hidden: 16, heads: 1, kv_heads: 1, mlp: 48}}
  - {name: medium, model: {hidden: 32, heads: 2, kv_heads: 2, mlp: 96}}
  - {name: large, model: {hidden: 64, heads: 4, kv_heads: 4, mlp: 192}}
grid:
  train.tokens: [1e5, 2e5, 4e5]
  optimizer.lr: [2e-3, 8e-3, 3.2e-2]
