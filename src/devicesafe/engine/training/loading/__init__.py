"""Which samples each step gets, and how they are loaded.

schedule.py   how long the run is, and what is due after each step
batches.py    plans each step: its sample indices, cut into micro-batches for each device
samples.py    reads samples from the dataset, each under its own seed, and collates them
loader.py     the DataLoader that turns plans into batches, and survives a dead worker
"""
