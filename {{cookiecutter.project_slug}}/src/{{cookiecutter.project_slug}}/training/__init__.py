"""The engine: the same result on any number of devices, through any interruption."""
