"""Lets small tensors stand for large ones under --shapes-only."""

import sys


def lower_the_threshold(elements):
    """Makes the tests' small tensors count as large, so that they get no values."""
    for name, module in list(sys.modules.items()):
        if name.startswith("devicesafe.simulator.shapes") and hasattr(module, "LARGE"):
            module.LARGE = elements
