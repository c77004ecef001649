"""Finds the cause of a fault, and the line of source code to change."""
