"""`check`: runs one module in several settings on virtual GPUs, and explains what breaks.

Start at `schedule.py`. It gives a `Trial`, the module under test, to each of the `settings/`, in
a process from `isolation/`. `inspection/` records what the module does, `diagnosis/` finds the line
to change from that, and `report.py` shows it.
"""
