extends: base.yaml
trainer: {max_steps: 6}
