"""Detects replicas whose parameters diverge, and gradients that a collective cuts off."""
