"""Compares two runs' records of a step. It knows no particular bug, only what must be equal.

comparison.py  the order: samples, rate, loss, gradient, update, score. Start here
samples.py     whether the two runs have trained on the same data
rates.py       learning rates, their schedules, and an optimizer's other settings
gradients.py   losses, gradients and updates
scores.py      what the script prints and logs
wording.py     how the two runs and their values are named
"""
