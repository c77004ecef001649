"""Detects ranks that repeat or skip samples, or that draw the same random numbers."""
