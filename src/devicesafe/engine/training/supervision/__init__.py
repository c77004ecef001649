"""What happens between steps: validating, logging, saving and stopping.

supervisor.py    the callback that does all four
revalidating.py  validates outside the schedule, when a run resumes
schedule.py      how long the run is, and what is due after each step
finite.py        ends the run on a NaN or an infinity, before it is saved
stopping.py      makes all ranks stop at the same step
signals.py       installs handlers for SIGINT, SIGTERM and SIGHUP
"""
