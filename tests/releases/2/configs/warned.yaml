extends: base.yaml
model: {_target_: frozen_2.pretrained}
loss: {_target_: frozen_2.SummedFeatureLoss}
optimizer: {lr: 0.01}
trainer: {accumulate_grad_batches: 2}
