"""Simulates what a function does differently on CUDA: autocast, attention, cuDNN and cuFFT."""
