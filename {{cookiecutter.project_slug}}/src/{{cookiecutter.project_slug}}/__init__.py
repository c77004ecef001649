"""A PyTorch training project that gives the same result on any number of devices."""
