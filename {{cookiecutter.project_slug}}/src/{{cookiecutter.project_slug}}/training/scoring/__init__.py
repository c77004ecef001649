"""Validation: loss terms and metrics, reduced over all ranks."""
