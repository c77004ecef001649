"""Builds and checks what a config names.

parts.py            builds the objective and the metrics
datasets.py         builds the datasets
lightning_parts.py  builds and sets up a LightningModule and a LightningDataModule
loaders.py          takes the datasets from their loaders
folds.py            cuts a dataset into folds
trainable.py        decides which layers of the objective train
trained.py          loads the config and the network of a checkpoint
data_report.py      builds and checks the two datasets of `train`, and prints what they found
held_out.py         keeps validation and test files apart from training files
moved_data.py       keeps a run's split when its data has moved, for `evaluate`
listing.py          asks any dataset for its files, and leaves some of them out
marks.py            recognises a run's training files after they have moved
"""
