extends: base.yaml
objective: {_target_: frozen_2.Adversarial}
optimizers:
  critic: {_target_: torch.optim.Adam, lr: 0.01}
trainer: {accumulate_grad_batches: 2}
