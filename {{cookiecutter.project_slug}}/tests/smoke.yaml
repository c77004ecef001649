# The forum's gradient loss on a small scale. The last batch of each epoch has three samples.
batch_size: 8
data:
  train: {_target_: tests.parts.NoisyTiles, count: 35}
  val: {_target_: tests.parts.NoisyTiles, count: 7}
model: {_target_: tests.parts.SmallDenoiser}
loss:
  _target_: {{ cookiecutter.project_slug }}.losses.GradientLoss
optimizer: {_target_: torch.optim.Adam, lr: 0.01}
trainer: {max_steps: 30, val_check_interval: 5}
