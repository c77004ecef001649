# The resolved config of this run.
seed: 3
run_dir: one_process
init_from: null
batch_size: 8
val_batch_size: null
drop_last: false
workers: 0
data:
  train:
    _target_: frozen.Waves
    count: 43
  val:
    _target_: frozen.Waves
    count: 7
model:
  _target_: frozen.Net
loss:
  _target_: torch.nn.MSELoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.05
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
  devices: 1
  num_nodes: null
  accumulate_grad_batches: 2
  precision: 32-true
  gradient_clip_val: 0.5
  compile: false
  deterministic: false
  val_check_interval: 5
  log_every_n_steps: 2
  timeout: 600
  shard: []
  callbacks: null
  loggers: null
checkpoint:
  every_n_steps: 100
  monitor: loss
  mode: auto
