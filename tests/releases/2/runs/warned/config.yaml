# The resolved config of this run.
seed: 3
run_dir: runs/warned
init_from: null
batch_size: 8
val_batch_size: null
drop_last: false
workers: 0
data:
  train:
    _target_: frozen.Waves
    count: 44
  val:
    _target_: frozen.Waves
    count: 7
  test: null
  collate: null
  val_share: null
model:
  _target_: frozen_2.pretrained
loss:
  _target_: frozen_2.SummedFeatureLoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
scheduler:
  _target_: torch.optim.lr_scheduler.StepLR
  step_size: 7
  gamma: 0.5
metrics:
  mae:
    _target_: torchmetrics.MeanAbsoluteError
trainer:
  max_steps: 20
  strategy: auto
  accelerator: cpu
  devices: auto
  num_nodes: null
  accumulate_grad_batches: 2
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
