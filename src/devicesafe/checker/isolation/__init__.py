"""Runs each setting in a process of its own, with or without fork."""
