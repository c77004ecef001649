"""The settings that a module is checked in: one GPU, DataParallel, DDP and other dtypes."""
