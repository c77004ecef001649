batch_size: 4
val_batch_size: 1
data:
  train: {_target_: demo.data.denoise.NoisyPictures, root: images, crop: 8}
  val: {_target_: demo.data.denoise.NoisyPictures, root: samples/val, crop: 16, augment: false}
model: {_target_: demo.models.Denoiser, width: 2, depth: 1}
loss: {_target_: torch.nn.MSELoss}
optimizer: {_target_: torch.optim.SGD, lr: 0.05}
trainer: {max_steps: 20, accelerator: cpu, val_check_interval: 6, log_every_n_steps: 2}
