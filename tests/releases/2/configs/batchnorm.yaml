extends: base.yaml
model: {_target_: frozen_2.NormalisedNet}
data:
  train: {count: 48}
trainer: {devices: 2, accumulate_grad_batches: 2}
