extends: base.yaml
model: {_target_: frozen_2.NormalisedNet}
trainer:
  callbacks:
    ema: {_target_: lightning.pytorch.callbacks.EMAWeightAveraging, decay: 0.9}
