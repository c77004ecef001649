"""The run itself, on Lightning's Trainer.

To follow a step, read `trainer/optimizer_step.py`, and then `after_step` in
`supervision/supervisor.py`. To follow a resume, read `run.py` and `records/run_folder.py`.
Each part imports only from later ones.

run.py             `fit` and `validate`
parts.py           what is trained, and what the preflight found that it needs
supervision/       what follows a step: validating, logging, saving and stopping
reporting/         the logs and the console
trainer/           Lightning's side: the Trainer, its module, the optimizer step and callbacks
scoring/           validation's loss terms and metrics, reduced over all ranks
lightning_module/  a user's LightningModule as an objective
strategies/        one device, dp, ddp and fsdp, behind one interface
records/           the run folder and its checkpoints
step/              the pieces of a step that need no strategy
loading/           which samples a step gets, and how they are loaded
plain_data.py      state as a checkpoint can hold it
devices/           devices, processes and process groups
randomness/        derives every seed from the step, so that no random state is saved
"""
