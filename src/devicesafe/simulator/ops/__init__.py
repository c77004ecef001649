"""CUDA's device, dtype and determinism rules for each op, and the kernels that only CUDA has."""
