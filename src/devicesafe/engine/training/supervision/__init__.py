"""What happens between steps: validating, logging, saving and stopping.

supervisor.py    does all four, in `after_step`
revalidating.py  abandons a validation, or loads best.ckpt for one
finite.py        ends the run on a NaN or an infinity, before it is saved
stopping.py      makes all ranks stop at the same step
"""
