"""The run folder and its checkpoints.

run_folder.py      claims the folder, and finds the step to resume from
identity.py        decides whether a stored run is the same experiment as this one
inputs.py          finds the code and the files that a config names
source.py          hashes the code that a run uses, from its files
earlier_source.py  tells edits from the update, for a run that hashed whole files
cells.py           does so for a notebook's cells and a running script
fingerprints.py    hashes the data
siblings.py        picks a folder when the config sets no run_dir
continuing.py      gives a command the defaults of the run that it continues
stored.py          reads a stored run's config and step, without torch
lock.py            keeps a second live run out
provenance.py      records the command, packages and source of each start
command_line.py    the command, for that record
git_state.py       the commit and a patch of uncommitted changes, for that record
frozen_weights.py  leaves frozen weights out of a checkpoint
checkpoints.py     reads and writes checkpoint files
"""
