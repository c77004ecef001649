"""Random numbers.

seeding.py         derives every seed from a key, such as the step
generators.py      finds and reseeds the generators that datasets and modules keep
global_state.py    restores the generators and settings that a command changes
"""
