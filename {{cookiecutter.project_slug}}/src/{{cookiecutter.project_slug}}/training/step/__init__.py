"""One optimizer step. Start with `optimizer_step.py`."""
