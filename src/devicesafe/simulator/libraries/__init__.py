"""Simulates the kernels that only CUDA has: cuDNN, cuFFT, fused attention and SyncBatchNorm."""
