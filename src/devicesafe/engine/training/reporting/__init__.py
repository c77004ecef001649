"""The logs and the console.

report.py             rank 0's logging, which uses the files below
rows.py               collects the losses and learning rates of a logged step
stopwatch.py          measures throughput, and the time spent waiting for data
logs.py               metrics.csv and preview images
hyperparameters.py    sends the config to each logger
progress.py           the progress bar
"""
