"""Simulates NCCL on top of gloo."""
