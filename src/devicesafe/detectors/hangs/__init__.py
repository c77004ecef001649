"""Detects collectives that do not match across ranks, and deadlocks."""
