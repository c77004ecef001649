"""The checker: takes a module through each setting on virtual GPUs and explains what breaks."""
