"""What a run writes: its folder, its logs and its console output.

The run folder:
run_folder.py         claims the folder, and finds the step to resume from
identity.py           decides whether a stored run is the same experiment as this one
siblings.py           picks a folder when the config sets no run_dir
stored.py             reads a stored run's config and step, without torch
lock.py               keeps a second live run out
provenance.py         records the command, packages and source of each start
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
