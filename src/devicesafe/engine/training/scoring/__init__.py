"""Validation: loss terms and metrics, reduced over all ranks.

validation.py       the callback that turns validation outputs into scores
means.py            weighted means over micro-batches and ranks
metric_scores.py    the config's metrics, from torchmetrics or as plain callables
monitoring.py       checks the names that best.ckpt and callbacks monitor
"""
