# A grid like the Ultra-Scale Playbook's. Notebook 4 predicts it; `jaxtrain sweep --slurm` would measure it.
base: {data.train: synthetic, train.steps: 10, train.micro_batch: 1, checkpoint.every: 0}
rank_by: speed
grid:
  model.preset: [playbook-1b, playbook-3b, playbook-8b, playbook-80b]
  gpus: [8, 32, 128, 512]
  mesh.tp: [1, 2, 4, 8, 16]
  mesh.pp: [1, 2, 4, 8]
  parallel.zero: [1, 3]
