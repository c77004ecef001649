"""Intercepts torch's Python functions and tensor methods, above the dispatcher."""
