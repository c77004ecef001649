"""Datasets. Any map-style dataset of `(input, target)` trains.

The example's base class finds the files, holds out a share of them, and serves `predict`.
"""
