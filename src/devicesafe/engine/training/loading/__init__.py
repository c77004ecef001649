"""Which samples each step gets, and how they are loaded.

schedule.py             how long the run is, and what is due after each step
order.py                the order of an epoch: shuffled, weighted, or by a sampler
batches.py              plans each step: its sample indices, cut into micro-batches for each device
validation_batches.py   plans a validation
samples.py              reads samples from the dataset, each under its own seed, and collates them
loader.py               the DataLoader that turns plans into batches, and survives a dead worker
streams.py              reads a dataset that can only be iterated
stream_position.py      cuts a stream into batches, and finds its place again
stream_loader.py        shares a stream's batches out among the ranks
"""
