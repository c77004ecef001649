# yaml-language-server: $schema=../config.schema.json
# One whole experiment. Change a key here, or on the command line: optimizer.lr=1e-3
# Every other key is in the manual's config-keys.md.
seed: 0
batch_size: 16  # samples per optimizer step, over all devices and accumulation steps
val_batch_size: 1  # per process; validation images may differ in size
workers: 0  # data loading processes per device; raise it if the logged data_wait_share is high

data:
  train:
    _target_: {{ cookiecutter.project_slug }}.data.pairs.ImagePairs
    root: samples/train
    inputs: inputs  # folders in root, whose images are matched by name
    targets: targets
    suffix: ""  # what ends the inputs' names only, such as x2
    scale: ${model.scale}
    crop: 24  # in the input's pixels
    min_samples: 256  # a few images are repeated to fill an epoch
    value_range: null  # black and white in files of over 8 bits; null infers their depth
  val:
    _target_: {{ cookiecutter.project_slug }}.data.pairs.ImagePairs
    root: samples/val  # if only data.train.root is yours, a tenth of that is held out
    inputs: ${data.train.inputs}
    targets: ${data.train.targets}
    suffix: ${data.train.suffix}
    scale: ${model.scale}
    crop: 256  # at most, from the middle; null for whole images
    augment: false
    value_range: ${oc.select:data.train.value_range,null}  # data.train's, if it has one

model:
  _target_: {{ cookiecutter.project_slug }}.models.Upscaler
  scale: 2  # a target's width over its input's; 1 for images of equal size
  width: 16

loss:
  _target_: {{ cookiecutter.project_slug }}.losses.WeightedSum
  terms:
    intensity:
      _target_: torch.nn.L1Loss
    gradient:
      _target_: {{ cookiecutter.project_slug }}.losses.FusedGradientLoss
  weights: {intensity: 1.0, gradient: 1.0}

metrics:
  psnr:
    _target_: {{ cookiecutter.project_slug }}.metrics.PSNR

optimizer:
  _target_: torch.optim.Adam
  lr: 1e-3

scheduler:
  _target_: {{ cookiecutter.project_slug }}.schedulers.WarmupCosine
  warmup_steps: 50

trainer:
  max_steps: 500
  strategy: auto  # or single, dp, ddp, ddp_spawn, fsdp
  devices: auto  # every GPU, or one CPU process
  precision: 32-true  # or bf16-mixed, 16-mixed
  accumulate_grad_batches: 1
  val_check_interval: 100

checkpoint:
  every_n_steps: 100
  monitor: loss  # or psnr: the score that picks best.ckpt
