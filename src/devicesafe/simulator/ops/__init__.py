"""Applies CUDA's device, dtype and determinism rules to each op in the dispatcher."""
