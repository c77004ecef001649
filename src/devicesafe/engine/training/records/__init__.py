"""What a run writes: its folder, its logs and its console output.

The run folder:
run_folder.py         claims the folder, and finds the step to resume from
identity.py           decides whether a stored run is the same experiment as this one
inputs.py             finds the code and the files that a config names
source.py             hashes the code that a run uses, from its files
cells.py              does so for a notebook's cells and a running script
fingerprints.py       hashes the data
siblings.py           picks a folder when the config sets no run_dir
continuing.py         gives a command the defaults of the run that it continues
stored.py             reads a stored run's config and step, without torch
lock.py               keeps a second live run out
provenance.py         records the command, packages and source of each start
command_line.py       the command, for that record
git_state.py          the commit and a patch of uncommitted changes, for that record
atomic.py             writes a file completely or not at all

The logs and the console:
report.py             rank 0's logging, which uses the files below
rows.py               collects the losses and learning rates of a logged step
stopwatch.py          measures throughput, and the time spent waiting for data
logs.py               metrics.csv and preview images
hyperparameters.py    sends the config to each logger
progress.py           the progress bar
console.py            keeps a closed pipe or a narrow encoding from ending the run
"""
