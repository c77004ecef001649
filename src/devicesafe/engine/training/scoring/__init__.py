"""Validation: loss terms and metrics, reduced over all ranks.

validation.py       the callback that turns validation outputs into scores
metric_scores.py    the config's metrics, from torchmetrics or as plain callables
"""
