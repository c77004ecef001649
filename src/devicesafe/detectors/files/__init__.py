"""Detects ranks that race to read or write one file."""
