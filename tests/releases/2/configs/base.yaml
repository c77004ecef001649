seed: 3
batch_size: 8
data:
  train: {_target_: frozen.Waves, count: 44}
  val: {_target_: frozen.Waves, count: 7}
model: {_target_: frozen.Net}
loss: {_target_: torch.nn.MSELoss}
optimizer: {_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9}
scheduler: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 7, gamma: 0.5}
metrics:
  mae: {_target_: torchmetrics.MeanAbsoluteError}
trainer: {max_steps: 20, accelerator: cpu, val_check_interval: 6, log_every_n_steps: 2}
