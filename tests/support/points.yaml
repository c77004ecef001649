seed: 0
run_dir: run
batch_size: 8
workers: 0
data:
  train: {_target_: mine.Points, count: 41}
  val: {_target_: mine.Points, count: 7}
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 1}
loss: {_target_: torch.nn.MSELoss}
optimizer: {_target_: torch.optim.SGD, lr: 0.05}
trainer:
  max_steps: 30
  strategy: auto
  devices: auto
  accumulate_grad_batches: 1
checkpoint: {every_n_steps: 5}
