# yaml-language-server: $schema=../config.schema.json
# One whole experiment. Change a key here, or on the command line: optimizer.lr=1e-3
# Every other key is in the manual's config-keys.md.
seed: 0
batch_size: 16  # samples per optimizer step, over all devices and accumulation steps
val_batch_size: 1  # per process; validation images may differ in size
workers: 0  # data loading processes per device; raise it if the logged data_wait_share is high

data:
  train:
    _target_: {{ cookiecutter.project_slug }}.data.segment.MaskedPictures
    root: samples/train  # holds images/ and masks/, paired by name
    classes: ${model.classes}
    ignore: null  # a mask value that counts for no class, often 255
    crop: 64
    min_samples: 256  # a few images are repeated to fill an epoch
    value_range: null  # black and white in files of over 8 bits; null infers their depth
    class_map: null  # from mask values or colours to classes: see the manual's data.md
    layout: null  # other folders and name suffixes
  val:
    _target_: {{ cookiecutter.project_slug }}.data.segment.MaskedPictures
    root: samples/val  # if only data.train.root is yours, a tenth of that is held out
    classes: ${model.classes}
    ignore: ${data.train.ignore}
    crop: null  # whole images
    augment: false
    value_range: ${oc.select:data.train.value_range,null}  # data.train's, if it has one
    class_map: ${oc.select:data.train.class_map,null}
    layout: ${oc.select:data.train.layout,null}

model:
  _target_: {{ cookiecutter.project_slug }}.models.Segmenter
  classes: 1  # without the background
  width: 16

loss:
  _target_: {{ cookiecutter.project_slug }}.losses.SegmentationLoss

metrics:
  iou:
    _target_: {{ cookiecutter.project_slug }}.metrics.IoU
    classes: ${model.classes}

optimizer:
  _target_: torch.optim.Adam
  lr: 2e-3

trainer:
  max_steps: 300
  strategy: auto  # or single, dp, ddp, ddp_spawn, fsdp
  devices: auto  # every GPU, or one CPU process
  precision: 32-true  # or bf16-mixed, 16-mixed
  accumulate_grad_batches: 1
  val_check_interval: 100

checkpoint:
  every_n_steps: 100
  monitor: loss  # or iou: the score that picks best.ckpt
