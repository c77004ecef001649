# The resolved config of this run.
seed: 0
run_dir: runs/twelve_bits
init_from: null
batch_size: 4
val_batch_size: 1
drop_last: false
workers: 0
data:
  train:
    _target_: demo.data.denoise.NoisyPictures
    root: images
    crop: 8
  val:
    _target_: demo.data.denoise.NoisyPictures
    root: samples/val
    crop: 16
    augment: false
  test: null
  collate: null
  val_share: null
model:
  _target_: demo.models.Denoiser
  width: 2
  depth: 1
loss:
  _target_: torch.nn.MSELoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.05
scheduler: null
metrics: null
trainer:
  max_steps: 20
  strategy: auto
  accelerator: cpu
  devices: auto
  num_nodes: null
  accumulate_grad_batches: 1
  precision: 32-true
  gradient_clip_val: null
  compile: false
  deterministic: false
  val_check_interval: 6
  log_every_n_steps: 2
  timeout: 600
  shard: []
  callbacks: null
  loggers: null
  max_epochs: null
  sync_batchnorm: false
  tf32: null
  limit_val_batches: null
  overfit_batches: null
  profile_steps: null
  num_sanity_val_steps: -1
checkpoint:
  every_n_steps: 100
  monitor: loss
  mode: auto
micro_batch_size: null
objective: null
optimizers: null
param_groups: null
check:
  skip: []
  timeout: 60.0
init_strict: true
